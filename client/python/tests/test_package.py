import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import running

import collsynth
from collsynth.client import GroupSet, Need
from collsynth.language import MSCCLProgram
from collsynth.language.collectives import AllReduce
from collsynth.language.routines import allreduce_ring_inplace
from collsynth.topologies import load, ring


def test_the_package_and_the_command_have_one_version():
    printed = subprocess.check_output(["collsynth", "--version"], text=True)
    assert printed.split() == ["collsynth", collsynth.__version__]


def test_the_client_shares_its_cache_with_the_command_line(server, run):
    client = collsynth.Client(server)
    answer = client.plan("allgather", load("dgx1", gpus=[0, 1, 2]), "8M", budget=0)
    assert not answer.cached and list(client.watch(answer.key)) == [answer.plan]
    again = run(f"plan allgather -t dgx1 --gpus 0-2 -s 8M --budget 0s --server {server}")
    assert (again["id"], again["cached"]) == (answer.plan.id, True)
    assert b"collsynth plan" in client.fetch(answer.plan.id[:8])


def test_a_refusal_carries_its_code_and_reason(server):
    with pytest.raises(collsynth.ServerError, match="unknown method") as refusal:
        collsynth.Client(server).plan("allgather", "dgx1", 1024, method="magic")
    assert (refusal.value.code, refusal.value.reason) == ("INVALID_ARGUMENT", "BAD_REQUEST")


def test_a_submitted_program_competes_in_the_cache(server):
    client = collsynth.Client(server)
    with MSCCLProgram("mine", ring(4), AllReduce(4, 4, True), 1) as program:
        allreduce_ring_inplace(4)
    assert not client.submit(program, "64M").served
    pinned = client.submit(program, "64M", pin=True)
    assert client.plan("allreduce", ring(4), "64M", in_place=True, budget=0).plan == pinned.plan


def test_a_job_has_a_binding_for_each_group(server, staged):
    client = collsynth.Client(server)
    places = [("node", 0), ("node", 1), ("elsewhere", 0), ("elsewhere", 1)]
    sets = [GroupSet("pairs", [[0, 1], [2, 3]], [Need("allreduce", "1M")])]
    job = client.create_job("from-python", places, sets, prefer_plans=True)
    assert [binding.fallback for binding in job.bindings] == [None, "UNKNOWN_NODE"]
    client.end_job(job.id)
    assert client.job(job.id).state == "ended"


def test_a_token_leaves_loopback_in_clear_only_if_the_caller_says_so(server, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef")
    # Linux takes this address for the machine itself, so it leads to the test's own server.
    elsewhere = server.replace("127.0.0.1", "0.0.0.0")
    with pytest.raises(collsynth.ServerError, match="could read the token"):
        collsynth.Client(elsewhere, token_file=tmp_path / "token")
    client = collsynth.Client(elsewhere, token_file=tmp_path / "token", insecure=True)
    assert client.plan("gather", "ring:3", "1K", budget=0).plan.id


def test_a_call_outlasts_a_restart_of_the_server(tmp_path):
    serve = "collsynth", "serve", "--data-dir", tmp_path, "--listen"
    with running(*serve, "127.0.0.1:0") as process:
        url = process.stdout.readline().split()[-1]
        client, hasty = collsynth.Client(url, patience=80), collsynth.Client(url, patience=0)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.plan, "gather", "ring:3", "1K", budget=0)
        with pytest.raises(collsynth.ServerError, match="cannot reach"):
            hasty.job("any")
        with running(*serve, url.removeprefix("http://")):
            assert not answer.result().cached
