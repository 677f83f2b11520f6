"""Ranks on several nodes. Each letter of a layout is a rank, and names its node."""

import hashlib
import json

import pytest

SERIAL = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}
RACK = {"STAND_IN_CLUSTER": 1, "STAND_IN_CLIQUE": 1}
OLD_NCCL = {"STAND_IN_NCCL_VERSION": 22809}
SLOW = 200_000


def is_all_on_plans(outcome):
    return outcome.count("on_plan") > 0 and not outcome.reasons() and not outcome.warnings


@pytest.mark.parametrize("variables", [{}, SERIAL], ids=["overlapping", "serial"])
@pytest.mark.parametrize(("ranks", "nodes"), [(6, 2), (6, 3)])
def test_an_outside_client_passes(job, outside_client, ranks, nodes, variables):
    command = [*outside_client, f"--ranks={ranks}", f"--nodes={nodes}", f"--seed={ranks + nodes}"]
    outcome = job.command([("--prefer-plans", command, variables)])
    on_plan, on_nccl = outcome.count("on_plan"), outcome.count("on_nccl")
    assert on_plan >= 0.7 * (on_plan + on_nccl)
    assert not outcome.warnings


@pytest.mark.parametrize("variables", [{}, SERIAL], ids=["overlapping", "serial"])
@pytest.mark.parametrize("layout", ["ab", "aaabb", "abacbaa"])
def test_every_collective_is_right_on_unequal_nodes(job, layout, variables):
    assert is_all_on_plans(job("every_collective()", layout, **variables))


@pytest.mark.parametrize("variables", [{}, SERIAL], ids=["overlapping", "serial"])
def test_every_collective_is_right_on_equal_nodes(job, variables):
    """Small calls take NCCL's collectives on rails there, and these rails are not in rank order."""
    outcome = job("every_collective()", "abccba", **variables)
    assert is_all_on_plans(outcome)


def test_every_type_and_operator_is_right(job):
    assert is_all_on_plans(job("every_type_and_operator()", "aabb"))


@pytest.mark.parametrize(
    ("layout", "variables"), [("aabb", {}), ("aabb", SERIAL), ("aaabb", OLD_NCCL)], ids=str
)
@pytest.mark.parametrize("kind", ["AllGather", "ReduceScatter", "AllReduce"])
def test_a_large_call_is_right(job, kind, layout, variables):
    assert is_all_on_plans(job(f"sums_of_several_tiles({kind!r}, 200)", layout, **variables))


@pytest.mark.parametrize("variables", [{}, SERIAL], ids=["overlapping", "serial"])
@pytest.mark.parametrize(
    "program",
    [
        "plans_back_to_back()",
        "graph_over_two_streams()",
        "group_of_two_communicators()",
        "group_over_two_streams()",
        "group_that_nccl_has_begun()",
        "message_that_waits_beside_a_plan()",
        "children([0, 1, 0, 1])",
    ],
)
def test_streams_graphs_and_groups_hold(job, program, variables):
    outcome = job(program, "aabb", **variables)
    assert not outcome.warnings
    assert outcome.reasons() <= {
        "first seen under graph capture",
        "the kernel cannot reduce this type",
        "the operator is the job's own",
    }
    assert {report["pid"] for report in outcome.reports if report["calls"]} == {
        report["pid"] for report in outcome.reports if any(r["on_plan"] for r in report["calls"])
    }
    assert len(outcome.reports) == 4


def test_one_thread_drives_all_gpus_of_its_node(job):
    assert is_all_on_plans(job("each_process_drives(2)", "ab"))


@pytest.mark.parametrize("variables", [{}, RACK], ids=["network", "rack"])
@pytest.mark.parametrize("how", ["abort", "revoke", "shrink"])
def test_a_wait_can_be_ended(job, how, variables):
    outcome = job(f"ended_while_waiting({how!r})", "aabb", **variables)
    # The smaller communicator may have lost its hub with rank 0.
    assert sum(row["on_plan"] for row in outcome.rows if row["rank_count"] == 4) == 7


@pytest.mark.parametrize("variables", [{}, RACK], ids=["network", "rack"])
def test_memory_comes_back(job, variables):
    assert is_all_on_plans(job("memory_comes_back(256)", "aab", **variables))


def test_the_race_decides_for_all_nodes(job):
    sums = {"program": "sums(counts=[1000, 1000])", "ranks": "aaaabbbb", "flags": ""}
    slow = job(**sums, STAND_IN_KERNEL_DELAY_US={"a": 0, "b": SLOW})
    assert slow.count("on_plan") == 0
    assert slow.reasons() == {"the plan was not 10% faster in the race"}
    wrong = job(**sums | {"flags": "--prefer-plans"}, STAND_IN_WRONG_GPU=5)
    assert wrong.count("on_plan") == 0
    assert wrong.reasons() == {"a plan's result differs from NCCL's"}


@pytest.mark.parametrize("bare", "abc")
def test_a_node_without_the_library_leaves_all_on_nccl(job, bare):
    flags = {node: None if node == bare else "--prefer-plans" for node in "abc"}
    outcome = job("sums()", "aabbcc", flags)
    assert (outcome.count("on_plan"), outcome.count("on_nccl")) == (0, 12)
    assert all("without collsynth" in reason for reason in outcome.reasons())
    assert len(outcome.warnings) == 2


def test_a_child_without_that_node_runs_plans(job):
    flags = {"a": "--prefer-plans", "b": "--prefer-plans", "c": None}
    assert job("children([0, 0, 0, 1, 1])", "aabcc", flags).count("on_plan") == 3


def test_gpus_with_little_free_memory_take_nccl(job):
    outcome = job("sums()", "aabb", STAND_IN_MEMORY_MIB={"a": 81920, "b": 1024})
    [warning] = outcome.warnings
    assert outcome.count("on_plan") == 0 and "under 1 GiB free" in warning


def test_a_rank_that_is_late_for_a_race_only_puts_it_off(job):
    outcome = job("late_rank(23, is_new_size=True)", "aabb")
    assert (outcome.count("on_nccl"), outcome.count("on_plan")) == (4, 12)
    assert not outcome.warnings


def test_a_finalized_communicator_can_be_destroyed(job):
    program = "comm = world(); sums(comm); nccl.CommFinalize(comm); nccl.CommDestroy(comm)"
    assert is_all_on_plans(job(program, "aab"))


def test_a_job_whose_children_share_resources_takes_nccl(job):
    outcome = job("sums()", "aabb", NCCL_COMM_SPLIT_SHARE_RESOURCES=1)
    [warning] = outcome.warnings
    assert outcome.count("on_plan") == 0 and "splitShare" in warning


def test_the_variable_that_the_warning_names_overrides_a_config_that_shares(job):
    program = "sums_with_config(split_share=1)"
    [warning] = job(program, "aabb").warnings
    assert "NCCL_COMM_SPLIT_SHARE_RESOURCES=0" in warning
    assert is_all_on_plans(job(program, "aabb", NCCL_COMM_SPLIT_SHARE_RESOURCES=0))


def plan_ids(outcome):
    return {row["plan_id"] for row in outcome.rows}


def test_a_rack_is_one_domain_where_nccl_can_map_it(job):
    network = job("every_collective([1021])", "aabb")
    rack = job("every_collective([1021])", "aabb", **RACK)
    old = job("every_collective([1021])", "aabb", **RACK, **OLD_NCCL)
    assert all(map(is_all_on_plans, [network, rack, old]))
    assert plan_ids(old) == plan_ids(network)
    assert plan_ids(rack).isdisjoint(plan_ids(network))


def test_racks_and_a_lone_node_share_a_plan(job):
    cliques = {"a": 1, "b": 1, "c": 2, "d": 2, "e": 3}
    outcome = job("every_collective([1021])", "aabcde", STAND_IN_CLUSTER=1, STAND_IN_CLIQUE=cliques)
    assert is_all_on_plans(outcome)


@pytest.mark.parametrize("job_ranks", [[0, 1, 2, 3], [2, 0, 3, 1]])
def test_a_staged_plan_runs_in_the_order_of_the_jobs_ranks(job, collsynth, tmp_path, job_ranks):
    plan, flags = tmp_path / "plan", ["-t", "dgx-h100", "--nodes", 2, "--gpus", "0,1"]
    collsynth("plan", "allgather", *flags, "-s", "16K", "--budget", "0s", "-o", plan)
    plan = plan.rename(tmp_path / f"{hashlib.sha256(plan.read_bytes()).hexdigest()}.plan")
    binding = {"collective": "allgather", "root": None, "in_place": False, "fallback": None}
    binding |= {"min_size": 1024, "max_size": 1 << 20, "plan_id": plan.stem, "file": plan.name}
    index = {
        "format_version": 1,
        "ranks": [{"node": "ab"[rank // 2], "gpu": rank % 2} for rank in range(4)],
        "groups": [{"ranks": [0, 1, 2, 3], "bindings": [binding]}],
    }
    (tmp_path / "job.json").write_text(json.dumps(index))
    program = f"""use_device(rank() % 2)
comm = made(nccl.CommInitRank, 4, shared_id("id"), {job_ranks}.index(rank()))
Collective(comm, "AllGather").issue().check()"""
    outcome = job(program, "aabb", "--prefer-plans --max-blocks 2", COLLSYNTH_JOB_DIR=tmp_path)
    assert is_all_on_plans(outcome) and plan_ids(outcome) == {plan.stem}
