"""The backend under `torchrun`, with four processes on Gloo."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

SCRIPTS = Path(__file__).with_name("ranks")
TRAIN = SCRIPTS / "train.py"
WRAPPED = "-m", "collsynth.torch"
GPUS = "--ranks node:3,0,2,6 --prefer-plans --budget 0s --deadline 5m"


def torchrun(*arguments, **variables):
    """Returns stderr."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    variables = {f"COLLSYNTH_{name}": str(value) for name, value in variables.items()}
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "COLLSYNTH_REPORT": "1"} | variables
    command = [sys.executable, *launcher, "--nproc-per-node=4", *arguments]
    ran = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """The weights and the traces of a run on Gloo alone."""
    folder = tmp_path_factory.mktemp("plain")
    (folder / "traces").mkdir()
    torchrun(TRAIN, folder / "weights", folder / "traces")
    return torch.load(folder / "weights"), folder / "traces"


def test_each_collective_equals_pytorchs_own_on_plans_from_the_server(server, staged, run):
    kinds = "allreduce allgather reduce-scatter alltoall broadcast@1 reduce@1 gather@1 scatter@1"
    needs = " ".join(f"--need {kind}:1..64K" for kind in kinds.split())
    run(f"job create all {GPUS} --tp 2 {needs} --need tp:allreduce:1..4K --server {server}")
    torchrun(SCRIPTS / "collectives.py", SERVER=server, JOB_ID="all")


def test_from_a_profile_to_a_trained_model_and_the_operators_page(
    server, staged, run, plain_run, tmp_path
):
    expected, traces = plain_run
    profile = run(f"profile {traces} -t dgx1 --gpus 0-3 --warm --budget 0s --server {server}")
    assert {each["collective"]: each["calls"] for each in profile["operations"]}[
        "allreduce"
    ] == 4 * 6
    (tmp_path / "profile.json").write_text(json.dumps(profile))

    misses = run(f"cache stats --server {server}")["misses"]
    create = "job create ddp --ranks node:2,3,0,1 --prefer-plans --budget 0s"
    job = run(f"{create} --profile {tmp_path}/profile.json --server {server}")
    assert job["fallbacks"] == 0 and job["stagings"][0]["state"] == "staged"
    assert run(f"cache stats --server {server}")["misses"] == misses

    (tmp_path / "traces").mkdir()
    said = torchrun(
        *WRAPPED, TRAIN, tmp_path / "weights", tmp_path / "traces", JOB_DIR=staged / "ddp"
    )
    plan = next(b["plan"]["id"][:12] for b in job["bindings"] if b["collective"] == "allreduce")
    allreduces = [line for line in said.splitlines() if line.startswith("collsynth: allreduce")]
    assert sum("6 calls" in line and plan in line for line in allreduces) == 4, said
    torch.testing.assert_close(torch.load(tmp_path / "weights"), expected)
    assert run(f"profile {tmp_path}/traces")["operations"] == profile["operations"]

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"{server}/jobs/ddp").read().decode()
    assert job["bindings"][0]["plan"]["id"][:12] in page and "staged" in page


@pytest.mark.parametrize("trouble", ["damaged", "disabled"])
def test_all_ranks_fall_back_together(trouble, server, staged, run, plain_run, tmp_path):
    run(f"job create fallback {GPUS} --need allreduce:1..64K --server {server}")
    folder = Path(shutil.copytree(staged / "fallback", tmp_path / "job"))
    next(folder.glob("*.plan")).write_bytes(b"damaged")
    # One rank alone has the damaged copy.
    script = tmp_path / "one_odd_rank.py"
    script.write_text(
        "import os, runpy\n"
        f"if os.environ['RANK'] == '2': os.environ['COLLSYNTH_JOB_DIR'] = {str(folder)!r}\n"
        f"runpy.run_path({str(TRAIN)!r})"
    )
    disable = int(trouble == "disabled")
    said = torchrun(
        *WRAPPED, script, tmp_path / "weights", JOB_DIR=staged / "fallback", DISABLE=disable
    )
    assert "on plan" not in said and said.count("run no plans, since rank 2") == 1 - disable
    torch.testing.assert_close(torch.load(tmp_path / "weights"), plain_run[0])
