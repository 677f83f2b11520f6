"""deploy/kubernetes/entrypoint.py, with a process for each pod."""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys

import pytest
from conftest import REPOSITORY, STAND_IN, finished

pytestmark = pytest.mark.torch

SCRIPT = REPOSITORY / "deploy/kubernetes/entrypoint.py"
ENTRYPOINT = STAND_IN, sys.executable, SCRIPT
# Like training, it goes on until it is stopped.
TRAIN = "sh", "-c", 'echo "$COLLSYNTH_JOB_ID"; read -r _; exit 7'
NEED = "--need=allgather:1M..4M"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def indexed_job(server, nodes=("node", "other"), **more):
    """The variables of each pod."""
    return [
        {"JOB_COMPLETION_INDEX": str(index), "NODE_NAME": node, "COLLSYNTH_SERVER": server, **more}
        for index, node in enumerate(nodes)
    ]


def flags(job, pods=2):
    return f"--job={job} --pods={pods} --gpus=8 --first-pod=127.0.0.1"


@contextlib.contextmanager
def training(options, variables):
    """The pods, and the id that each one's command got. Leaving lets the commands end."""
    command = *ENTRYPOINT, f"--port={free_port()}", *options.split(), "--", *TRAIN
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        pods = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | its_own, **pipes))
            for its_own in variables
        ]
        yield pods, [pod.stdout.readline().strip() for pod in pods]


def train(options, variables):
    """The ids that the pods' commands got."""
    with training(options, variables) as (pods, ids):
        pass
    assert [pod.returncode for pod in pods] == [7] * len(pods)
    return ids


@pytest.fixture
def show(server, staged, run):
    return lambda job: run(f"job show {job} --server {server}")


def test_the_pods_of_a_job_create_it_together(server, show):
    assert train(f"{flags('pods')} {NEED}", indexed_job(server)) == ["pods"] * 2
    job = show("pods")
    assert (job["state"], job["ranks"]) == ("ended", 16)
    assert [node["node"] for node in job["stagings"]] == ["node", "other"]


def test_a_job_has_plans_after_it_was_suspended_or_killed(server, show):
    options = f"{flags('resumed')} {NEED}"
    with training(options, indexed_job(server)) as (pods, ids):
        for pod in pods:
            pod.kill()
    assert (ids, show("resumed")["state"]) == (["resumed"] * 2, "live")

    with training(options, indexed_job(server, ["node", "third"])) as (pods, ids):
        assert ids == ["resumed.attempt-2"] * 2
        assert (show("resumed")["state"], show(ids[0])["state"]) == ("ended", "live")
        assert [node["node"] for node in show(ids[0])["stagings"]] == ["node", "third"]
        for pod in pods:
            pod.terminate()
            assert pod.wait() == 143
    assert show(ids[0])["state"] == "ended"

    assert train(options, indexed_job(server)) == ["resumed.attempt-3"] * 2


@pytest.mark.parametrize("layout", ["--tp=2 --pp=2", "--tp=4 --dp=2"])
def test_needs_and_groups_are_those_of_job_create(server, show, run, layout):
    job = f"layout-{layout.split()[0][-1]}"
    needs = "dp:allreduce:1M..4M", "tp:allgather:1M", "pp:allgather:2M", "broadcast@3:4K"
    options = " ".join([layout, "--prefer-plans", *(f"--need={need}" for need in needs)])
    expected = run(f"job create {job}-cli --ranks node:0-7 {options} --server {server}")
    run(f"job end {job}-cli --server {server}")
    train(f"{flags(job, pods=1)} {options}", indexed_job(server, ["node"]))

    def rows(job):
        return [row | {"plan": bool(row["plan"])} for row in job["bindings"]]

    assert rows(show(job)) == rows(expected)
    assert any(row["plan"] for row in rows(expected) if row["set"] == "dp")


def test_lockstep_is_promised_for_the_named_set_alone(monkeypatch):
    options = "--index=0 --node=node --tp=8 --need=tp:allgather:1M --need=dp:allgather:1M"
    words = f"entrypoint.py {flags('tied')} {options} --lockstep=dp -- true"
    monkeypatch.setattr(sys, "argv", words.split())
    script = runpy.run_path(str(SCRIPT))
    sets = script["group_sets"](script["parse_arguments"]())
    assert {each.name: each.lockstep for each in sets} == {"tp": False, "dp": True}


@pytest.mark.parametrize(("processes", "ranks"), [("4", 8), ("auto", 16)])
def test_kubeflow_trainers_variables_replace_the_flags(server, show, processes, ranks):
    job = f"trainer-{processes}"
    common = {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": processes,
        "PET_MASTER_ADDR": "127.0.0.1",
        "COLLSYNTH_JOB_ID": job,
        "COLLSYNTH_SERVER": server,
        # torchrun goes by PET_NODE_RANK, whatever this says.
        "JOB_COMPLETION_INDEX": "0",
    }
    variables = [
        common | {"PET_NODE_RANK": str(index), "NODE_NAME": node}
        for index, node in enumerate(["node", "other"])
    ]
    assert train(NEED, variables) == [job] * 2
    assert show(job)["ranks"] == ranks


def test_a_second_attempts_ranks_run_the_servers_plan(server, show, run):
    run(f"job create again --ranks node:0-1 --need allreduce:4K --budget 0s --server {server}")
    pod = "NODE_NAME=node", "PET_NNODES=1", "PET_NODE_RANK=0", "PET_NPROC_PER_NODE=4"
    pod += "PET_MASTER_ADDR=127.0.0.1", f"PET_MASTER_PORT={free_port()}"
    options = f"--port={free_port()}", "--need=dp:allreduce:4K", "--prefer-plans"
    torchrun = sys.executable, "-m", "torch.distributed.run", "-m", "collsynth.torch"
    script = REPOSITORY / "client/python/tests/ranks/reporting.py"
    command = "env", *pod, *ENTRYPOINT, *options, "--", *torchrun, "--prefer-plans", script
    usages = json.loads(finished(*command, SERVER=server, JOB_ID="again").stdout)
    assert show("again.attempt-2")["bindings"][0]["plan"]["id"] in [u["plan_id"] for u in usages]


def test_pods_run_while_the_service_is_down(server_that_is_down, capfd):
    variables = indexed_job(server_that_is_down, COLLSYNTH_JOB_ID="alone")
    assert train(f"{flags('alone')} {NEED}", variables) == [""] * 2
    assert "no plans from the server" in capfd.readouterr().err


def test_pods_run_with_a_need_that_is_refused(server, capfd):
    assert train(f"{flags('refused')} --need=allsorts:1M", indexed_job(server)) == [""] * 2
    assert "allsorts" in capfd.readouterr().err


def test_a_pod_runs_when_its_port_is_taken(server, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = f"{flags('taken', pods=1)} {NEED} --port={taken.getsockname()[1]}"
        assert train(options, indexed_job(server, ["node"])) == [""]
    assert "no plans from the server" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (f"{NEED} --tp=3", "is not the job's 16 ranks"),
        ("--need=experts:alltoall:1M", "COLLECTIVE[@ROOT]:SIZES"),
    ],
)
def test_wrong_flags_are_named(server_that_is_down, options, words):
    command = *ENTRYPOINT, *f"{flags('wrong')} {options} -- true".split()
    variables = os.environ | indexed_job(server_that_is_down)[0]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert ran.returncode == 2 and words in ran.stderr
