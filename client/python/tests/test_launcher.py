"""`python -m collsynth.torch`, and how a job's plans reach it. None of this needs PyTorch."""

import shutil
import sys

import pytest
from conftest import REPOSITORY, STAND_IN, finished, reported_calls

LAUNCHER = sys.executable, "-m", "collsynth.torch"
JOB = REPOSITORY / "examples/nccl_job.py"
SHOW_START = """
import sys, beside
from collsynth.torch import report
print(__name__, sys.argv[1:], sys.flags.optimize, report())
sys.exit(7 if "libcollsynth_nccl" in open("/proc/self/maps").read() else 1)
"""


@pytest.mark.parametrize(
    "words",
    [
        "-O -m collsynth.torch job/train.py",
        "-Om collsynth.torch --max-blocks 4 -- job/train.py",
        "-O -mcollsynth.torch -m job.train",
    ],
)
def test_a_script_starts_as_it_would_without_the_launcher(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").mkdir()
    (tmp_path / ("beside.py" if "job.train" in words else "job/beside.py")).touch()
    (tmp_path / "job/train.py").write_text(SHOW_START)
    arguments = ["--report", "a b", "-m", "--", "--help"]
    ran = finished(sys.executable, *words.split(), *arguments, status=7)
    assert (ran.stdout, ran.stderr) == (f"__main__ {arguments} 1 []\n", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [("", "<SCRIPT>"), ("missing.py", "missing.py"), ("-t dgx9 train.py", "known topology")],
)
def test_a_mistake_is_named(words, message):
    assert message in finished(*LAUNCHER, *words.split(), status=2).stderr


def test_without_a_launcher_the_report_is_empty():
    code = "import collsynth.torch; print(collsynth.torch.report())"
    assert finished(sys.executable, "-c", code).stdout == "[]\n"


@pytest.fixture(scope="module")
def servers_plan(server, staged, run):
    """The id of the plan of the job `sums`."""
    create = "job create sums --ranks node:3,0,2 --need allreduce:1M --prefer-plans --budget 0s"
    return run(f"{create} --server {server}")["bindings"][0]["plan"]["id"]


@pytest.fixture
def sums(tmp_path, monkeypatch):
    """Runs that job. Gives the plan that ran all calls, or None for NCCL, and what was printed."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0,2")

    def sums(**variables):
        flags = "-t", "dgx1", "--prefer-plans", "--report", tmp_path / "reports"
        said = finished(STAND_IN, *LAUNCHER, *flags, JOB, **variables).stderr
        rows = reported_calls(tmp_path / "reports")
        [(plan, *counts)] = {(row["plan_id"], row["on_plan"], row["on_nccl"]) for row in rows}
        assert len(rows) == 3 and counts == ([3, 0] if plan else [0, 3])
        return plan, said

    return sums


def test_a_staged_folder_wins_over_the_server(sums, servers_plan, staged, server_that_is_down):
    found = sums(JOB_DIR=staged / "sums", SERVER=server_that_is_down, JOB_ID="sums")
    assert found == (servers_plan, "")


def test_without_that_folder_the_plans_are_fetched(sums, servers_plan, server, tmp_path):
    assert sums(JOB_DIR=tmp_path / "absent", SERVER=server, JOB_ID="sums") == (servers_plan, "")


def test_exec_fetches_what_an_agent_stages_and_keeps_one_copy(
    servers_plan, server, staged, tmp_path
):
    for _ in range(2):
        command = "collsynth-agent", "exec", "printenv", "COLLSYNTH_JOB_DIR"
        ran = finished(*command, SERVER=server, JOB_ID="sums", CACHE_DIR=tmp_path)
        [fetched] = (tmp_path / "jobs").iterdir()
        assert (ran.stdout, ran.stderr) == (f"{fetched}\n", "")
    finished("diff", "--recursive", fetched, staged / "sums")


@pytest.mark.parametrize("trouble", ["no server", "no job", "no token", "no certificate"])
def test_a_job_whose_plans_cannot_be_fetched_makes_its_own(
    trouble, sums, servers_plan, server, server_that_is_down
):
    variables, cause = {
        "no server": ({"SERVER": server_that_is_down}, server_that_is_down),
        "no job": ({"JOB_ID": "unheard-of"}, "unheard-of"),
        "no token": ({"TOKEN_FILE": "absent-token"}, "absent-token"),
        "no certificate": ({"CA_FILE": "absent.pem"}, "a CA file needs"),
    }[trouble]
    plan, said = sums(**{"SERVER": server, "JOB_ID": "sums"} | variables)
    [warning] = said.splitlines()
    assert "no plans from the server" in warning and cause in warning
    assert plan not in (None, servers_plan)


def test_with_a_damaged_plan_all_ranks_take_nccl(sums, servers_plan, staged, tmp_path):
    folder = shutil.copytree(staged / "sums", tmp_path / "job")
    next(folder.glob("*.plan")).write_bytes(b"damaged")
    plan, said = sums(JOB_DIR=folder)
    [warning] = said.splitlines()
    assert plan is None and "staged plan" in warning


def test_a_disabled_job_runs_no_plans_and_calls_no_server(sums, server_that_is_down):
    plan, said = sums(DISABLE=1, REPORT=1, SERVER=server_that_is_down, JOB_ID="sums")
    assert plan is None
    assert ["0 on a plan, 3 on NCCL" in line for line in said.splitlines()] == [True] * 3
