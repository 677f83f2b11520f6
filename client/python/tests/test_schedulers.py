"""The hooks of deploy/, under a real Slurm of one node and as the pods of a Kubernetes job."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from conftest import REPOSITORY, running

WRAPPER = REPOSITORY / "deploy/slurm/collsynth-srun"
ENTRYPOINT = REPOSITORY / "deploy/kubernetes/entrypoint.py"
SHOW_PLANS = 'echo "$COLLSYNTH_JOB_ID"; ls "${COLLSYNTH_JOB_DIR:-/dev/null}"; exit 7'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A cluster whose one node is `node`, with eight stand-ins for GPUs."""
    if not shutil.which("slurmd"):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path_factory.mktemp("slurm")
    for gpu in range(8):
        (folder / f"gpu{gpu}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
SlurmUser={getpass.getuser()}
SlurmdUser={getpass.getuser()}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:8
PartitionName=all Nodes=node Default=YES
""")
    subprocess.run(["mungekey", f"--keyfile={folder}/key"], check=True)
    munge_files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as daemons:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        daemons.enter_context(running("munged", "-Ff", f"--socket={folder}/munge", *munge_files))
        wait_until((folder / "munge").exists)
        daemons.enter_context(running("slurmctld", "-D"))
        daemons.enter_context(running("slurmd", "-D", "-N", "node"))
        wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%t") == "idle")
        yield


def sbatch(folder, server, staged):
    """The exit status and the lines of a job that holds GPUs 3 to 7, since another has the rest."""
    script = folder / "job.sh"
    options = "--need allreduce:1M --prefer-plans --budget 0s"
    script.write_text(f"#!/bin/sh\n{WRAPPER} {options} -- sh -c '{SHOW_PLANS}'\n")
    variables = {"COLLSYNTH_SERVER": server, "COLLSYNTH_STAGE_DIR": str(staged.parent)}
    files = f"--output={folder}/out", f"--error={folder}/err"
    with running("srun", "--gres=gpu:3", "sh", "-c", "echo started; sleep 600") as other:
        other.stdout.readline()
        command = ["sbatch", "--wait", "--gres=gpu:5", *files, script]
        status = subprocess.call(command, env=os.environ | variables, timeout=120)
    return status, (folder / "out").read_text().splitlines(), (folder / "err").read_text()


def test_a_slurm_step_gets_plans_for_its_own_gpus(slurm, server, staged, run, tmp_path):
    status, (job, *files), said = sbatch(tmp_path, server, staged)
    assert status == 7 and "job.json" in files and len(files) == 2, said
    shown = run(f"job show {job} --server {server}")
    assert shown["state"] == "ended"
    expected = f"job create same --ranks node:3-7 --need allreduce:1M --budget 0s --server {server}"
    assert shown["bindings"][0]["plan"]["id"] == run(expected)["bindings"][0]["plan"]["id"]


def test_a_slurm_step_runs_while_the_service_is_down(slurm, server_that_is_down, staged, tmp_path):
    status, lines, said = sbatch(tmp_path, server_that_is_down, staged)
    assert (status, lines) == (7, ["", "/dev/null"]) and "runs on NCCL" in said


def pods(job, server):
    """The first line and the exit status of each of two pods."""
    options = f"--job={job} --pods=2 --gpus=8 --first-pod=127.0.0.1 --port={free_port()}"
    command = [sys.executable, ENTRYPOINT, *options.split(), "--need=allgather:1M..4M", "--"]
    # Pod 0 ends the job, and in a real one it cannot finish before the others have started.
    command += ["sh", "-c", f"sleep 2; {SHOW_PLANS}"]
    started = []
    for index, node in enumerate(["node", "other"]):
        pod = {"JOB_COMPLETION_INDEX": str(index), "NODE_NAME": node, "COLLSYNTH_SERVER": server}
        started.append(subprocess.Popen(command, env=os.environ | pod, stdout=subprocess.PIPE))
    return [
        (pod.communicate(timeout=120)[0].decode().split("\n")[0], pod.wait()) for pod in started
    ]


@pytest.mark.torch
def test_the_pods_of_a_job_create_it_together(server, staged, run):
    assert pods("pods", server) == [("pods", 7)] * 2
    job = run(f"job show pods --server {server}")
    assert (job["state"], job["ranks"]) == ("ended", 16)
    assert [node["node"] for node in job["stagings"]] == ["node", "other"]


@pytest.mark.torch
def test_pods_run_while_the_service_is_down(server_that_is_down):
    assert pods("alone", server_that_is_down) == [("", 7)] * 2
