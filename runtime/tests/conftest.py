"""Runs the programs of jobs.py under the library, on the stand-ins."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STAND_IN = ROOT / "scripts/stand-in"
BUILT = ROOT / "target/debug"

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/stand-in")]
from no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401


def eventually(attempt):
    """Only a test that has failed runs out of tries."""
    for _ in range(300):
        if found := attempt():
            return found
        time.sleep(0.5)
    pytest.fail("it has not happened")


@dataclass
class Outcome:
    said: str
    reports: list

    @property
    def rows(self):
        return [row for report in self.reports for row in report["calls"]]

    @property
    def warnings(self):
        return [line for line in self.said.splitlines() if line.startswith("collsynth: warning")]

    def count(self, where):
        return sum(row[where] for row in self.rows)

    def reasons(self):
        return {row["reason"] for row in self.rows} - {None}


class Jobs:
    """The jobs of one test share a cache."""

    def __init__(self, folders):
        self.folders, self.cache = folders, folders.mktemp("cache")

    def command(self, commands):
        """Takes a list of (flags, command, variables). With no flags at all, there is no library."""
        folder, processes = self.folders.mktemp("job"), []
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("COLLSYNTH", "NCCL"))}
        clean["COLLSYNTH_STAGE_DIR"] = folder  # Not that of this machine's own agent.
        clean |= {"COLLSYNTH_CACHE_DIR": self.cache, "PYTHONPATH": f"{HERE}:{ROOT}/tests/stand-in"}
        with open(folder / "said", "a") as said:
            for flags, command, variables in commands:
                launcher = [BUILT / "collsynth-agent", "exec", "--report", folder / "reports"]
                launcher = [] if flags is None else [*launcher, *flags.split(), "--"]
                environment = {name: str(value) for name, value in (clean | variables).items()}
                whole = [STAND_IN, *launcher, *command]
                processes.append(subprocess.Popen(whole, env=environment, cwd=folder, stderr=said))
        try:
            statuses = [process.wait(timeout=300) for process in processes]
        finally:
            for process in processes:
                process.kill()
            print((folder / "said").read_text())
        assert not any(statuses)
        reports = [json.loads(file.read_text()) for file in folder.glob("reports/*")]
        return Outcome((folder / "said").read_text(), reports)

    def __call__(self, program, ranks=2, flags="--prefer-plans", last=None, **variables):
        """`ranks` is a number, or has a letter for each: its node. `last` has other flags or
        variables for the last rank. A variable may be a dictionary, with a value for each node."""
        nodes = "a" * ranks if isinstance(ranks, int) else ranks
        commands = []
        for rank, node in enumerate(nodes):
            own = {"flags": flags, "RANK": rank, "WORLD_SIZE": len(nodes), "NCCL_HOSTID": node}
            own |= variables | (last if last and rank == len(nodes) - 1 else {})
            own = {k: v[node] if isinstance(v, dict) else v for k, v in own.items()}
            command = [sys.executable, "-c", f"from jobs import *; {program}"]
            commands.append((own.pop("flags"), command, own))
        return self.command(commands)


@pytest.fixture
def job(tmp_path_factory):
    subprocess.run([STAND_IN, "true"], check=True)
    return Jobs(tmp_path_factory)


@pytest.fixture
def outside_client():
    if "COLLSYNTH_REFEREE" not in os.environ:
        pytest.skip("COLLSYNTH_REFEREE is not set")
    referee = Path(os.environ["COLLSYNTH_REFEREE"])
    return [sys.executable, referee.with_name("nccl_client.py").resolve()]


@pytest.fixture
def collsynth():
    def run(*arguments):
        subprocess.run([BUILT / "collsynth", *map(str, arguments)], check=True)

    return run


@pytest.fixture
def service(tmp_path):
    """Starts a server that has the nodes a, b and c, whose agents read the stand-ins. It takes the
    variables of each, and gives a function that runs `collsynth` there and returns its JSON."""
    with ExitStack() as stack:

        def start(*command, **variables):
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        def serve(**variables_of_nodes):
            flags = "--listen=127.0.0.1:0", f"--data-dir={tmp_path}/data"
            serving = start(BUILT / "collsynth", "serve", *flags)
            server = f"--server={serving.stdout.readline().split()[-1]}"

            def run(words):
                command = [BUILT / "collsynth", "--json", *words.split(), server]
                return json.loads(subprocess.check_output(command))

            agent, agents = [STAND_IN, BUILT / "collsynth-agent", "serve", server], []
            for node in "abc":
                flags = f"--node={node}", f"--stage-dir={tmp_path}/{node}"
                agents.append(start(*agent, *flags, **variables_of_nodes.get(node, {})))
            while len(run("node list")["nodes"]) < 3:
                assert all(agent.poll() is None for agent in agents)
                time.sleep(0.05)
            run.url = server.removeprefix("--server=")
            return run

        yield serve
