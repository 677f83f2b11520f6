"""Plans from a staged job."""

import hashlib
import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import BUILT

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


@pytest.fixture
def service(tmp_path):
    """Runs `collsynth` against a server that has the nodes a, b and c, and gives its JSON."""
    with ExitStack() as stack:

        def start(program, *words):
            command = [BUILT / program, "serve", *words]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.terminate)
            return process

        def run(words):
            command = [BUILT / "collsynth", "--json", *words.split(), server]
            return json.loads(subprocess.check_output(command))

        serving = start("collsynth", "--listen=127.0.0.1:0", f"--data-dir={tmp_path}/data")
        server = f"--server={serving.stdout.readline().split()[-1]}"
        flags = [server, "--device=host", "-t", "dgx-h100"]
        agents = [
            start("collsynth-agent", *flags, f"--node={node}", f"--stage-dir={tmp_path}/{node}")
            for node in "abc"
        ]
        while len(run("node list")["nodes"]) < 3:
            assert all(agent.poll() is None for agent in agents)
            time.sleep(0.05)
        yield run


@pytest.mark.parametrize(
    ("layout", "ranks"), [("aabbcc", "a:0-1 b:2-3 c:4-5"), ("aaabcc", "a:0-2 b:3 c:4-5")]
)
def test_a_job_across_nodes_runs_the_servers_plans(job, service, tmp_path, layout, ranks):
    flags = [f"--ranks {places}" for places in ranks.split()]
    flags += [f"--need {kind}:1K..8K" for kind in ("allreduce", "broadcast@1")]
    flags += [f"--need {kind}:16K..32K" for kind in ("allgather", "reduce-scatter", "alltoall")]
    created = service(f"job create wide {' '.join(flags)} --prefer-plans --budget 0s")
    folders = {node: tmp_path / node / "jobs/wide" for node in "abc"}
    program = "comm = world(); [Collective(comm, kind).issue().check() for kind in KINDS[:5]]"
    outcome = job(program, layout, COLLSYNTH_JOB_DIR=folders)
    assert (outcome.count("on_plan"), outcome.warnings) == (30, [])
    bound = {binding["plan"]["id"] for binding in created["bindings"]}
    assert {row["plan_id"] for row in outcome.rows} <= bound
