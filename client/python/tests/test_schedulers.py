"""The hooks of deploy/, as the pods of a Kubernetes job."""

import os
import socket
import subprocess
import sys

import pytest
from conftest import REPOSITORY

ENTRYPOINT = REPOSITORY / "deploy/kubernetes/entrypoint.py"
SHOW_PLANS = 'echo "$COLLSYNTH_JOB_ID"; ls "${COLLSYNTH_JOB_DIR:-/dev/null}"; exit 7'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
