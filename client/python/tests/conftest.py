import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]
BINARIES = Path(os.environ.get("COLLSYNTH_BINARIES", REPOSITORY / "target/debug"))
STAND_IN = REPOSITORY / "scripts/stand-in"

sys.path.append(str(REPOSITORY / "tests"))
from no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

# For the commands and the scripts that the tests start.
os.environ["PATH"] = f"{BINARIES}{os.pathsep}{os.environ['PATH']}"
os.environ["PYTHONPATH"] = str(REPOSITORY / "client/python")
os.environ.pop("COLLSYNTH_SERVER", None)
# Or each of the many processes would compile PyTorch anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["COLLSYNTH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def run():
    """Runs `collsynth` with these words, and gives its JSON."""

    def run(words, *more):
        return json.loads(subprocess.check_output(["collsynth", "--json", *words.split(), *more]))

    return run


def finished(*command, status=0, **variables):
    """Runs a command, with `COLLSYNTH_` before the name of each of these variables."""
    environment = os.environ | {f"COLLSYNTH_{name}": str(text) for name, text in variables.items()}
    ran = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=900, check=False
    )
    assert ran.returncode == status, ran.stderr
    return ran


def reported_calls(folder):
    """The rows of all processes' reports."""
    return [row for file in folder.iterdir() for row in json.loads(file.read_text())["calls"]]


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The URL of a service."""
    data = tmp_path_factory.mktemp("data")
    with running("collsynth", "serve", "--listen=127.0.0.1:0", f"--data-dir={data}") as process:
        yield process.stdout.readline().split()[-1]


@pytest.fixture
def server_that_is_down():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{refusing.getsockname()[1]}"


@pytest.fixture(scope="session")
def staged(server, run, tmp_path_factory):
    """The folder in which the agent of the DGX-1 `node` stages jobs."""
    folder = tmp_path_factory.mktemp("staged")
    arguments = "--node=node", "-t", "dgx1", "--device=host", f"--server={server}"
    with running("collsynth-agent", "serve", *arguments, f"--stage-dir={folder}") as agent:
        while not run(f"node list --server {server}")["nodes"]:
            assert agent.poll() is None
            time.sleep(0.05)
        yield folder / "jobs"
