"""The hooks of deploy/, under a real Slurm of one node."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time

import pytest
from conftest import REPOSITORY, running

WRAPPER = REPOSITORY / "deploy/slurm/collsynth-srun"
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
