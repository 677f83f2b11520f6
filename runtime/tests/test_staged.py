"""Plans from a staged job."""

import hashlib
import json
from pathlib import Path

import pytest

GPUS = [0, 1, 2, 3, 7]
# The job's ranks take those GPUs in another order than the staged group does.
JOB = {"ranks": 5, "flags": "--prefer-plans -t dgx1", "CUDA_VISIBLE_DEVICES": "3,7,0,2,1"}


@pytest.fixture
def staged(collsynth, tmp_path):
    """An in-place plan for sums up to 8 KiB, and the answer "use NCCL" for larger ones."""
    plan, gpus = tmp_path / "plan", ",".join(map(str, GPUS))
    flags = ["-t", "dgx1", "--gpus", gpus, "-s", "4K", "--in-place", "--budget", "0s"]
    collsynth("plan", "allreduce", *flags, "-o", plan)
    plan = plan.rename(tmp_path / f"{hashlib.sha256(plan.read_bytes()).hexdigest()}.plan")
    need = {"collective": "allreduce", "root": None, "in_place": True, "fallback": None}
    small = need | {"min_size": 1024, "max_size": 8192, "plan_id": plan.stem, "file": plan.name}
    large = need | {"min_size": 8193, "max_size": 1 << 20, "plan_id": None, "file": None}
    large["fallback"] = {"reason": "BANNED", "message": "every plan is banned"}
    index = {
        "format_version": 1,
        "id": "run-17",
        "runtime": "torch",
        "ranks": [{"node": "here", "gpu": gpu} for gpu in GPUS],
        "groups": [{"set": "world", "ranks": list(range(5)), "bindings": [small, large]}],
    }
    (tmp_path / "job.json").write_text(json.dumps(index))
    return plan


def test_the_staged_job_decides_what_it_covers(job, staged):
    outcome = job("sums(counts=[10, 1000, 50_000])", **JOB, COLLSYNTH_JOB_DIR=staged.parent)
    quick, bound, banned = outcome.reports[0]["calls"]
    assert quick["on_plan"] == 1 and quick["plan_id"] != staged.stem
    assert bound["on_plan"] == 1 and bound["plan_id"] == staged.stem
    assert banned["on_nccl"] == 1 and "every plan is banned" in banned["reason"]
    assert not outcome.warnings


def test_other_gpus_get_plans_of_their_own(job, staged):
    outcome = job("sums()", 3, COLLSYNTH_JOB_DIR=staged.parent)
    assert outcome.count("on_nccl") == 0
    assert staged.stem not in {row["plan_id"] for row in outcome.rows}
    [warning] = outcome.warnings
    assert "the staged job matched none" in warning


def test_a_changed_plan_is_not_run(job, staged):
    staged.write_bytes(staged.read_bytes()[:-1])
    outcome = job("sums(counts=[1000])", **JOB, COLLSYNTH_JOB_DIR=staged.parent)
    [warning] = outcome.warnings
    assert outcome.count("on_plan") == 0 and "changed since it was staged" in warning


def test_ranks_with_different_jobs_take_nccl(job, staged):
    outcome = job("sums()", **JOB, last={"COLLSYNTH_JOB_DIR": staged.parent})
    [warning] = outcome.warnings
    assert outcome.count("on_plan") == 0 and "disagree on the staged job" in warning


def test_a_job_that_was_staged_in_format_1_runs(job):
    folder = Path(__file__).parents[2] / "cli/tests/samples/staged-1"
    program = "Collective(world(), 'Broadcast', 1024).issue().check()"
    outcome = job(program, 3, COLLSYNTH_JOB_DIR=folder)
    assert {(row["plan_id"][:8], row["on_plan"]) for row in outcome.rows} == {("a4a82603", 1)}


@pytest.mark.parametrize(
    ("layout", "ranks"), [("aabbcc", "a:0-1 b:2-3 c:4-5"), ("aaabcc", "a:0-2 b:3 c:4-5")]
)
def test_a_job_across_nodes_runs_the_servers_plans(job, service, tmp_path, layout, ranks):
    flags = [f"--ranks {places}" for places in ranks.split()]
    flags += [f"--need {kind}:1K..8K" for kind in ("allreduce", "broadcast@1")]
    flags += [f"--need {kind}:16K..32K" for kind in ("allgather", "reduce-scatter", "alltoall")]
    created = service()(f"job create wide {' '.join(flags)} --prefer-plans --budget 0s")
    folders = {node: tmp_path / node / "jobs/wide" for node in "abc"}
    program = "comm = world(); [Collective(comm, kind).issue().check() for kind in KINDS[:5]]"
    outcome = job(program, layout, COLLSYNTH_JOB_DIR=folders)
    assert (outcome.count("on_plan"), outcome.warnings) == (30, [])
    bound = {binding["plan"]["id"] for binding in created["bindings"]}
    assert {row["plan_id"] for row in outcome.rows} <= bound


def test_nodes_that_have_different_groups_share_the_plans_of_those_that_span_them(
    job, service, tmp_path
):
    needs = "--need tp:allreduce:1K..8K --need dp:allreduce:1K..8K"
    created = service()(f"job create both --ranks a,b,c:0-1 --tp 2 {needs} --prefer-plans")
    folders = {node: tmp_path / node / "jobs/both" for node in "abc"}
    outcome = job("data_parallel_sums(2)", "aabbcc", COLLSYNTH_JOB_DIR=folders)
    assert (outcome.count("on_plan"), outcome.warnings) == (6, [])
    bound = {it["plan"]["id"] for it in created["bindings"] if it["set"] == "dp"}
    assert {row["plan_id"] for row in outcome.rows} <= bound
