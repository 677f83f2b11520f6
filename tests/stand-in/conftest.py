import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STAND_IN = HERE.parents[1] / "scripts/stand-in"

sys.path.append(str(HERE.parent))
from no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("markers", "torch: needs PyTorch")


@dataclass
class Outcome:
    statuses: list[int]
    said: str


@pytest.fixture(scope="session")
def stand_in():
    subprocess.run([STAND_IN, "true"], check=True)
    return STAND_IN


@pytest.fixture(scope="session")
def toy_kernel(tmp_path_factory):
    library = tmp_path_factory.mktemp("toy") / "toy.so"
    subprocess.run(["g++", "-shared", "-fPIC", HERE / "toy_kernel.cpp", "-o", library], check=True)
    return library


@pytest.fixture
def attempt(stand_in, toy_kernel, tmp_path_factory):
    """Calls a function of a test file on the stand-ins, in one process for each rank."""

    def attempt(program, *arguments, ranks=1, nodes=1, **variables):
        folder = tmp_path_factory.mktemp("run")
        code = f"import {program.__module__} as tests; tests.{program.__name__}(*{arguments!r})"
        shared = {"PYTHONPATH": HERE, "STAND_IN_KERNELS": toy_kernel, "WORLD_SIZE": ranks}
        processes = []
        with open(folder / "said", "a") as said:
            for rank in range(ranks):
                own = shared | variables | {"RANK": rank, "NCCL_HOSTID": rank * nodes // ranks}
                environment = os.environ | {name: str(value) for name, value in own.items()}
                command = [stand_in, sys.executable, "-c", code]
                processes.append(
                    subprocess.Popen(command, env=environment, cwd=folder, stderr=said)
                )
        try:
            statuses = [process.wait(timeout=120) for process in processes]
        finally:
            for process in processes:
                process.kill()
            print((folder / "said").read_text())
        return Outcome(statuses, (folder / "said").read_text())

    return attempt


@pytest.fixture
def run(attempt):
    """As `attempt`, and all ranks must succeed."""

    def run(*arguments, **options):
        assert not any(attempt(*arguments, **options).statuses)

    return run
