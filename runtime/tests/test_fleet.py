"""Jobs that nobody has declared, with an agent on their node and a server behind it."""

import getpass
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import eventually

SLOW = 200_000
# A small sum on eight GPUs, for which a plan is predicted to be worth a race.
SUMS = "sums(counts=[1000] * 3)"
LONG = "from long_jobs import *; until_stopped({!r}{})"


@pytest.fixture
def fleet(service):
    return service()


@pytest.fixture
def undeclared(job, fleet, tmp_path):
    """Each job has an empty cache, as on a node that it has never run on."""

    def run(name, program=SUMS, ranks=8, flags="-t dgx1", **variables):
        for kind in "plans", "verdicts":
            shutil.rmtree(job.cache / kind, ignore_errors=True)
        variables["COLLSYNTH_STAGE_DIR"] = {node: tmp_path / node for node in "abc"}
        return job(program, ranks, flags, SLURM_JOB_ID=name, **variables)

    return run


def savings(fleet, name):
    rows = fleet("job list")["savings"]
    return next((row for row in rows if row["job"] == f"slurm-{name}"), None)


def ban_while_it_runs(fleet, start, name, stop):
    """Bans the plan that the job holds, and stops the job once it has made calls on NCCL."""

    def held():
        assert not running.done(), running.result()
        entries = [fleet(f"cache show {it['key']}") for it in fleet("cache list")["entries"]]
        holders = [holder for entry in entries for holder in entry["holders"]]
        return [it["plan_id"] for it in holders if it["job"] == f"slurm-{name}"]

    with ThreadPoolExecutor() as pool:
        running = pool.submit(start)
        try:
            [plan] = eventually(held)
            # Any node can be the first to report, but only that of rank 0 has the calls.
            assert eventually(lambda: savings(fleet, name))["on_nccl"] == 0
            with pytest.raises(subprocess.CalledProcessError):
                fleet(f"cache evict {plan}")
            fleet(f"cache ban {plan}")
            eventually(lambda: running.done() or savings(fleet, name)["on_nccl"])
        finally:
            stop.touch()
        outcome = running.result()
    [(on_plan, on_nccl)] = {(row["on_plan"], row["on_nccl"]) for row in outcome.rows}
    assert on_plan > 0 and on_nccl > 0
    assert outcome.reasons() == {"the plan was banned"}
    assert outcome.warnings == [
        f"collsynth: warning: using NCCL, because plan {plan[:12]} was banned"
    ]
    return outcome


def section_in_chromium(url, name, folder):
    flags = ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking"]
    browser = [os.environ.get("COLLSYNTH_CHROMIUM", "chromium"), f"--user-data-dir={folder}"]
    page = subprocess.check_output([*browser, *flags, "--dump-dom", url], text=True, timeout=120)
    section = re.search(f'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]
    return [re.sub("<.*?>", "", cell) for cell in re.findall("<td>(.*?)</td>", section)]


def test_the_fleet_learns_from_one_job_and_a_ban_reaches_the_next(undeclared, fleet, tmp_path):
    first = undeclared(1, STAND_IN_NCCL_DELAY_US=SLOW)
    [(plan, *times)] = {(row["plan_id"], *row["times"].values()) for row in first.rows}
    size, plan_us, nccl_us, cached = times
    assert (first.count("on_plan"), cached, first.warnings) == (24, False, [])

    eventually(lambda: (savings(fleet, 1) or {}).get("on_plan") == 3)
    saved = savings(fleet, 1)["gpu_seconds"]
    assert saved == pytest.approx(3 * 8 * (nccl_us - plan_us) / 1e6)
    [verdict] = eventually(
        lambda: [it for it in fleet(f"cache show {plan}")["verdicts"] if it["predicted_us"]]
    )
    assert (verdict["size"], verdict["plan_us"], verdict["won"]) == (size, plan_us, True)
    job, team, _, calls, shown = section_in_chromium(fleet.url, "saved-by-job", tmp_path / "web")
    assert (job, team, calls, shown) == ("slurm-1", getpass.getuser(), "3 of 3", f"{saved:.2f} s")

    # Its NCCL is quick, so a race of its own would have other times.
    stop = tmp_path / "stop"
    second = ban_while_it_runs(fleet, lambda: undeclared(2, LONG.format(str(stop), "")), 2, stop)
    found = {(row["plan_id"], *row["times"].values()) for row in second.rows}
    assert found == {(plan, size, plan_us, nccl_us, True)}


def test_a_ban_reaches_all_nodes_at_one_call_while_a_graph_goes_on(undeclared, fleet, tmp_path):
    stop = tmp_path / "stop"
    program = LONG.format(str(stop), ", with_graph=True")
    ban_while_it_runs(fleet, lambda: undeclared(1, program, "aabbc", "--prefer-plans"), 1, stop)


def test_a_plan_that_lost_is_offered_only_with_other_software(undeclared, fleet):
    lost = undeclared(1, STAND_IN_KERNEL_DELAY_US=SLOW)
    plan = lost.rows[0]["plan_id"]
    [verdict] = eventually(lambda: fleet(f"cache show {plan}")["verdicts"])
    assert not verdict["won"]
    again = undeclared(2, STAND_IN_NCCL_DELAY_US=SLOW)
    assert again.reasons() == {"the server's plans were measured, and none was 10% faster"}
    other = undeclared(3, STAND_IN_NCCL_DELAY_US=SLOW, STAND_IN_NCCL_VERSION=22809)
    assert {(row["plan_id"], row["on_plan"]) for row in other.rows} == {(plan, 3)}


def test_a_plan_that_was_wrong_is_banned(undeclared, fleet):
    assert undeclared(1, STAND_IN_WRONG_GPU=5).count("on_plan") == 0
    eventually(lambda: fleet("cache stats")["banned_plans"])
    [entry] = fleet("cache list")["entries"]
    ban = fleet(f"cache show {entry['key']}")["bans"][-1]
    assert ban["reason"] == f"it gave a wrong result on a (in job slurm-1 of {getpass.getuser()})"
    assert fleet("cache stats")["wrong_results"] == 1
    later = undeclared(2, flags="-t dgx1 --prefer-plans")
    assert ban["plan_id"] not in {row["plan_id"] for row in later.rows}


def test_a_job_in_another_numbering_gets_the_plan_that_is_pinned(undeclared, fleet):
    flags, program = "-t dgx1 --prefer-plans", "Collective(world(), 'Broadcast').issue().check()"
    undeclared(1, program, 5, flags, CUDA_VISIBLE_DEVICES="0,1,2,3,7")
    [entry] = fleet("cache list")["entries"]
    fleet(f"cache pin {entry['plan']['id']}")
    outcome = undeclared(2, program, 5, flags, CUDA_VISIBLE_DEVICES="7,1,3,0,2")
    assert {(row["plan_id"], row["on_plan"]) for row in outcome.rows} == {(entry["plan"]["id"], 1)}


def test_a_job_that_allows_few_blocks_still_runs_on_a_plan(undeclared):
    outcome = undeclared(1, "sums(counts=[300_000])", flags="-t dgx1 --prefer-plans --max-blocks 2")
    assert (outcome.count("on_plan"), outcome.warnings) == (8, [])


def test_one_types_loss_does_not_decide_for_another(undeclared, fleet):
    plan = undeclared(1, STAND_IN_KERNEL_DELAY_US=SLOW).rows[0]["plan_id"]
    eventually(lambda: fleet(f"cache show {plan}")["verdicts"])
    program = "comm = world(); [Collective(comm, code=code).issue().check() for code in 'if']"
    rows = undeclared(2, program, STAND_IN_NCCL_DELAY_US=SLOW).rows
    assert {(row["type"], row["on_plan"]) for row in rows} == {("int32", 0), ("float", 1)}


@pytest.mark.parametrize("listens", [False, True], ids=["gone", "stuck"])
def test_an_agent_that_does_not_answer_is_the_same_as_none(job, tmp_path, listens):
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(tmp_path / "agent.sock"))
        if listens:
            agent.listen(0)
        outcome = job("sums()", COLLSYNTH_STAGE_DIR=tmp_path)
    assert (outcome.count("on_plan"), outcome.count("on_nccl"), outcome.warnings) == (6, 0, [])
