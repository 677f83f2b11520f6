"""PyPI's CUDA wheel of PyTorch on plans, under `torchrun` on the stand-ins.

The job checks its own results. These tests read from the reports where its calls ran.
"""

import json
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import REPOSITORY, STAND_IN, finished, reported_calls

pytestmark = [pytest.mark.torch, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

JOB = REPOSITORY / "tests/stand-in/torch_job.py"
SCRIPTS = Path(__file__).with_name("ranks")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=4"]
LAUNCHERS = {
    "agent": lambda *flags: [STAND_IN, "collsynth-agent", "exec", *flags, "--", *TORCHRUN],
    "wheel": lambda *flags: [STAND_IN, *TORCHRUN, "-m", "collsynth.torch", *flags],
}
WORLD = 0, 1, 2, 3


def calls_on_plans(launcher, folder, *modes):
    """Runs the job, all of whose collectives must run on plans."""
    ran = finished(*LAUNCHERS[launcher]("--prefer-plans", "--report", folder), JOB, *modes)
    assert ran.stdout.splitlines() == [f"{mode}: ok" for mode in modes]
    assert "collsynth:" not in ran.stderr
    rows = reported_calls(folder)
    assert [row for row in rows if row["on_nccl"]] == []
    return rows


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_collective_is_right_on_plans_in_the_world_and_in_subgroups(launcher, tmp_path):
    rows = calls_on_plans(launcher, tmp_path, "collectives", "graph")
    # PyTorch makes its gather and scatter of sends and receives.
    collectives = "allreduce", "allgather", "reduce-scatter", "alltoall", "broadcast", "reduce"
    assert {(tuple(row["ranks"]), row["rank"], row["collective"]) for row in rows} == {
        (group, rank, collective)
        for group in [WORLD, (0, 2), (1, 3), (1, 2, 3)]
        for rank in range(len(group))
        for collective in collectives
    }


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("mode", "each_step"), [("ddp", ["allreduce"]), ("fsdp", ["allgather", "reduce-scatter"])]
)
def test_training_runs_on_plans(launcher, mode, each_step, tmp_path):
    rows = calls_on_plans(launcher, tmp_path, mode)
    repeated = {(row["rank"], row["collective"]) for row in rows if row["on_plan"] >= 3}
    assert repeated >= {(rank, collective) for rank in WORLD for collective in each_step}


def test_fsdp_runs_on_plans_across_two_nodes(tmp_path):
    on_its_node = ["--no-python", "sh", "-c", 'NCCL_HOSTID=$((RANK / 2)) exec "$@"', "sh"]
    launcher = LAUNCHERS["agent"]("--prefer-plans", "--report", tmp_path)
    ran = finished(*launcher, *on_its_node, sys.executable, JOB, "fsdp")
    assert ran.stdout.splitlines() == ["fsdp: ok"] and "collsynth:" not in ran.stderr
    rows = reported_calls(tmp_path)
    assert [row for row in rows if row["on_nccl"]] == []
    assert {row["nodes"] for row in rows} == {2}
    repeated = {(row["rank"], row["collective"]) for row in rows if row["on_plan"] >= 3}
    assert repeated >= {(rank, kind) for rank in WORLD for kind in ["allgather", "reduce-scatter"]}


def test_the_report_names_the_groups_and_the_servers_plans(server, staged, run):
    create = "job create report --ranks node:0-3 --need allreduce:4K --prefer-plans --budget 0s"
    plan = run(f"{create} --server {server}")["bindings"][0]["plan"]["id"]
    # The outer launcher's flag holds for the inner one, which alone learns of the job.
    command = [*LAUNCHERS["agent"]("--prefer-plans"), "--no-python", "env"]
    command += ["COLLSYNTH_JOB_ID=report", sys.executable, "-m", "collsynth.torch"]
    usages = json.loads(finished(*command, SCRIPTS / "reporting.py", SERVER=server).stdout)
    found = {(tuple(u["ranks"]), u["collective"], u["calls"], u["bytes"]): u for u in usages}
    staged_calls = WORLD, "allreduce", 2, 4 * (1024 + 1000)
    assert set(found) == {
        staged_calls,
        (WORLD, "allreduce", 1, 4 * 65536),
        ((1, 3), "broadcast", 1, 4 * 256),
    }
    assert found.pop(staged_calls)["plan_id"] == plan
    assert all(usage["plan_id"] not in (None, plan) for usage in found.values())


def test_the_report_of_a_disabled_job_names_no_plan():
    ran = finished(*LAUNCHERS["wheel"](), SCRIPTS / "reporting.py", DISABLE=1)
    found = [(u["collective"], u["plan_id"], u["calls"]) for u in json.loads(ran.stdout)]
    assert sorted(found) == [("allreduce", None, 3), ("broadcast", None, 1)]


def test_the_flight_recorders_dumps_name_the_rank_that_is_behind(run, tmp_path):
    finished("env", "TORCH_FR_BUFFER_SIZE=100", *TORCHRUN, SCRIPTS / "dumping.py", tmp_path)
    for form in "pickle", "json":
        profile = run(f"profile {tmp_path}/{form}")
        totals = [(it["collective"], it["calls"], it["bytes"]) for it in profile["operations"]]
        assert totals == [("allgather", 4, 320), ("allreduce", 7, 280), ("broadcast", 2, 56)]
        assert [it["disagreement"] for it in profile["communicators"]] == [
            "call 4 is missing on rank 2, but was made on rank 0 and 2 more",
            None,
        ]


def test_traces_tell_roots_and_peers(run, tmp_path):
    finished(STAND_IN, *TORCHRUN, SCRIPTS / "traced.py", tmp_path, SCRIPTS / "rooted.py")
    profile = run(f"profile {tmp_path}")
    roots = {need["collective"]: need["root"] for need in profile["needs"]}
    assert roots == {"allreduce": None, "broadcast": 2, "reduce": 3}
    pairs = {(pair["from"], pair["to"]): pair["bytes"] for pair in profile["matrices"][0]["pairs"]}
    assert pairs[3, 1] == 40


def test_from_a_profile_to_a_trained_model_and_the_operators_page(server, staged, run, tmp_path):
    finished(STAND_IN, *TORCHRUN, SCRIPTS / "traced.py", tmp_path / "traces", JOB, "ddp")
    warm = f"-t dgx1 --gpus 0-3 --warm --budget 0s --server {server}"
    profile = run(f"profile {tmp_path}/traces {warm}")
    assert {each["collective"]: each["calls"] for each in profile["operations"]}["allreduce"] == 12
    (tmp_path / "profile.json").write_text(json.dumps(profile))

    misses = run(f"cache stats --server {server}")["misses"]
    create = "job create ddp --ranks node:0-3 --prefer-plans --budget 0s --runtime torch"
    job = run(f"{create} --profile {tmp_path}/profile.json --server {server}")
    assert job["fallbacks"] == 0 and job["stagings"][0]["state"] == "staged"
    assert run(f"cache stats --server {server}")["misses"] == misses

    launcher = LAUNCHERS["wheel"]("--prefer-plans", "--report", tmp_path / "reports")
    finished(*launcher, JOB, "ddp", JOB_DIR=staged / "ddp")
    plan = next(b["plan"]["id"] for b in job["bindings"] if b["collective"] == "allreduce")
    rows = [row for row in reported_calls(tmp_path / "reports") if row["collective"] == "allreduce"]
    assert [(row["plan_id"], row["on_plan"], row["on_nccl"]) for row in rows] == [(plan, 3, 0)] * 4

    needs = [
        {key: need[key] for key in ("collective", "ranks", "max_size", "calls", "bytes")}
        for each in (profile, run(f"profile {tmp_path}/reports"))
        for need in each["needs"]
        if need["collective"] == "allreduce"
    ]
    assert needs == [needs[0]] * 2

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"{server}/jobs/ddp").read().decode()
    assert plan[:12] in page and "staged" in page
