"""Groups in lockstep on three nodes, of which one has lost NIC 3 and one has NIC 1 at half rate."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import sysfs
from conftest import BUILT, eventually

FAULTS = {"a": {}, "b": {"down": [3]}, "c": {"slow": [1]}}
KINDS = "allgather", "reduce-scatter", "allreduce", "alltoall"


@pytest.fixture
def cluster(service, tmp_path):
    trees = {node: sysfs.infiniband(tmp_path / f"sys-{node}", **FAULTS[node]) for node in FAULTS}
    return service(**{node: {"COLLSYNTH_SYSFS": tree.root} for node, tree in trees.items()})


@pytest.fixture
def run(job, cluster, tmp_path):
    """Stages a job on so many GPUs of each node, and runs a program of lockstep_jobs.py there."""

    def staged(program, gpus=4, tp=4, sizes="1K..64K", create="--lockstep dp", **variables):
        needs = " ".join(f"--need dp:{kind}:{sizes}" for kind in KINDS)
        ranks = f"--ranks a,b,c:0-{gpus - 1} --tp {tp}"
        staged.job = cluster(f"job create run {ranks} {needs} {create} --prefer-plans --budget 0s")
        variables["COLLSYNTH_JOB_DIR"] = {node: tmp_path / node / "jobs/run" for node in FAULTS}
        variables["COLLSYNTH_SYSFS"] = {node: tmp_path / f"sys-{node}" for node in FAULTS}
        layout = "".join(node * gpus for node in FAULTS)
        return job(f"from lockstep_jobs import *; {program}", layout, **variables)

    return staged


def tied_calls(outcome):
    return sum(row["on_plan"] for row in outcome.rows if row["in_lockstep"])


@pytest.mark.parametrize("gpus", [4, 8])
def test_tied_groups_get_their_own_results(run, gpus):
    outcome = run(f"every_tied_collective(4, {gpus})", gpus, sizes="4K..256K")
    assert (tied_calls(outcome), outcome.warnings) == (3 * gpus * 14, [])


def planned_chunks(plan):
    """By rank of the plan, the chunks that it sends and receives across the network."""
    shown = subprocess.check_output([BUILT / "collsynth", "show", plan, "--full"], text=True)
    counts, on_network = [], False
    for line in shown.splitlines():
        if re.fullmatch(r"rank \d+", line):
            counts.append([0, 0])
        elif line.startswith("  leg "):
            on_network = "NCCL" in line
        elif on_network and (chunks := re.search(r"\[(\d+)(?:\.\.(\d+))?]", line)):
            counts[-1]["send" not in line] += int(chunks[2]) - int(chunks[1]) if chunks[2] else 1
    return counts


def test_each_nic_carries_what_was_planned(run, tmp_path):
    # Chunks and lanes divide this count, so that no message is padded.
    gpus, nodes, count = 8, 3, 4 * 84 * 96
    size = 4 * nodes * count
    outcome = run(f"counted_calls(8, {count}, '{tmp_path}')", gpus, gpus, size)
    assert (tied_calls(outcome), outcome.warnings) == (24 * 4, [])
    counted = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(24)]
    for name, kind in ("AllGather", "allgather"), ("ReduceScatter", "reduce-scatter"):
        [plan] = {it["plan"]["id"] for it in run.job["bindings"] if it["collective"] == kind}
        planned = planned_chunks(tmp_path / f"a/jobs/run/{plan}.plan")
        # The plan has one group after another, and the job one node after another.
        planned = [planned[rank % gpus * nodes + rank // gpus] for rank in range(24)]
        alone = 4 * count * (nodes - 1)
        chunk = 24 * alone / sum(sent for sent, _ in planned)
        carried = [own[name] for own in counted]
        assert carried == [[chunks * chunk for chunks in own] for own in planned]
        assert carried[gpus + 3] == [0, 0]
        assert max(carried[2 * gpus + 1]) <= 0.6 * alone
        assert max(map(max, carried)) <= 1.25 * alone


def test_tied_calls_may_be_grouped_and_late_and_those_of_graphs_take_nccl(run):
    outcome = run("groups_streams_and_graphs(4)")
    assert (tied_calls(outcome), outcome.warnings) == (12 * 5, [])
    assert outcome.reasons() == {"a call in a graph cannot be tied to other groups'"}


def test_the_race_decides_for_all_groups(run):
    outcome = run("one_allgather(4)", flags="", STAND_IN_KERNEL_DELAY_US=20_000)
    assert outcome.reasons() == {"the plan was not 10% faster in the race"}
    assert len({row["times"]["plan_us"] for row in outcome.rows}) == 1
    assert (outcome.count("on_nccl"), outcome.warnings) == (12, [])


def test_a_wrong_result_on_one_gpu_unties_all_groups(run):
    outcome = run("one_allgather(4)", last={"STAND_IN_WRONG_GPU": 3})
    assert (outcome.count("on_nccl"), len(outcome.warnings)) == (12, 1)
    assert outcome.reasons() == {"a plan's result differs from NCCL's"}


def test_without_the_promise_nothing_is_tied(run):
    outcome = run("one_allgather(4)", create="")
    assert (tied_calls(outcome), outcome.count("on_plan")) == (0, 12)


def test_groups_in_another_order_than_was_staged_take_nccl(run):
    outcome = run("one_allgather(4, backwards=True)")
    assert outcome.count("on_nccl") == 12 and "in the order of the staged job" in min(
        outcome.reasons()
    )


def test_groups_take_nccl_where_one_cannot_join(run):
    outcome = run("one_allgather(4)", last={"COLLSYNTH_DISABLE": 1})
    assert outcome.count("on_nccl") == 12
    assert any("`dp` did not all come" in warning for warning in outcome.warnings)


def test_groups_that_miss_each_other_are_tied_later_and_to_the_right_communicators(run):
    outcome = run("two_communicators_with_a_late_group(4)", STAND_IN_DEADLOCK_SECONDS=0)
    on_plan = {(row["collective"], row["on_plan"]) for row in outcome.rows}
    assert on_plan == {("allgather", 2), ("reduce-scatter", 5)}


GATHER = "called allgather of 12 KiB with a count of 1024 int32"


@pytest.mark.parametrize(
    ("how", "good_calls", "words"),
    [
        ("size", 1, "group 3 called allgather of 11.72 KiB with a count of 1000 int32"),
        ("kind", 0, "group 3 called reduce-scatter sum of 12 KiB with a count of 1024 int32"),
        ("is silent", 1, "group 3 did not call within 5 s"),
        ("ends", 2, "group 3 ended"),
    ],
)
def test_a_broken_promise_is_an_error_that_names_the_groups_and_the_call(
    run, how, good_calls, words
):
    limit = {"COLLSYNTH_LOCKSTEP_TIMEOUT": 5} if how == "is silent" else {}
    outcome = run(f"broken_promise(4, '{how}', {good_calls})", **limit)
    errors = [line for line in outcome.said.splitlines() if line.startswith("collsynth: error")]
    assert len(errors) == (12 if how in ("size", "kind") else 9)
    start = (
        f"the groups of `dp` broke the promise of --lockstep at their tied call {good_calls + 1}"
    )
    assert all(start in line and GATHER in line and words in line for line in errors)


def test_a_ban_takes_all_groups_off_their_plan_at_one_call(run, cluster, tmp_path):
    stop, agents = tmp_path / "stop", {node: tmp_path / node for node in FAULTS}
    program = f"from long_jobs import *; until_stopped({str(stop)!r}, data_parallel(4), Tied)"

    def calls(where):
        return running.done() or sum(row[where] for row in cluster("job list")["savings"])

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, program, COLLSYNTH_STAGE_DIR=agents)
        try:
            eventually(lambda: calls("on_plan"))
            bound = [it for it in run.job["bindings"] if it["collective"] == "allgather"]
            for plan in {binding["plan"]["id"] for binding in bound}:
                cluster(f"cache ban {plan}")
            eventually(lambda: calls("on_nccl"))
        finally:
            stop.touch()
        rows = running.result().rows
    [(tied, on_plan, on_nccl)] = {(it["in_lockstep"], it["on_plan"], it["on_nccl"]) for it in rows}
    assert tied and on_plan > 0 and on_nccl > 0
