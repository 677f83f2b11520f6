"""Calls run on plans, and give what NCCL would."""

from pathlib import Path

import pytest

PCIE = Path(__file__).with_name("pcie.txt")


def all_on_plans(outcome):
    return outcome.count("on_plan") > 0 and not outcome.reasons() and not outcome.warnings


@pytest.mark.parametrize(
    "ranks, topology", [(2, "local"), (5, "dgx1"), (8, "dgx-h100"), (6, PCIE)], ids=str
)
def test_every_collective(job, ranks, topology):
    outcome = job("every_collective()", ranks, f"--prefer-plans -t {topology}")
    assert all_on_plans(outcome)
    assert len({row["collective"] for row in outcome.rows}) == 8
    assert len(outcome.reports) == ranks


def test_every_type_and_operator(job):
    assert all_on_plans(job("every_type_and_operator()", 4))


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_an_average_does_not_overflow(job, ranks):
    assert all_on_plans(job("average_of_the_largest_halves()", ranks))


def test_a_small_sum_on_a_switch_is_rounded_once(job):
    assert all_on_plans(job("halves_that_add_up_only_in_f32()", 8, "--prefer-plans -t dgx-h100"))


def test_plans_share_their_fifos(job):
    assert all_on_plans(job("plans_back_to_back()", 4, "--prefer-plans -t dgx1"))


@pytest.mark.parametrize("program", ["one_thread_drives([5, 0, 2])", "a_thread_for_each_gpu(3)"])
def test_ranks_in_one_process_need_no_ipc(job, program):
    assert all_on_plans(job(program, 1, STAND_IN_NO_IPC=1))


def test_a_graph_replays_plans_and_leaves_a_new_size_to_nccl(job):
    outcome = job("graph_over_two_streams()", 3)
    assert outcome.reasons() == {"first seen under graph capture"}
    assert outcome.count("on_nccl") == 3


def test_all_ranks_run_a_groups_plans_and_nccls_calls_in_one_order(job):
    assert job("group_of_two_communicators()", 3).reasons() == {
        "the kernel cannot reduce this type"
    }


def test_a_group_joins_its_streams(job):
    assert all_on_plans(job("group_over_two_streams()"))


def test_a_race_does_not_wait_for_the_jobs_other_kernels(job):
    assert all_on_plans(job("race_beside_a_waiting_receive()", 1))


@pytest.mark.parametrize("blocks", [1, 3])
def test_plans_keep_to_the_blocks_that_they_may_have(job, blocks):
    """A GPU of the stand-ins holds one block for each multiprocessor."""
    assert all_on_plans(job("sums()", 4, STAND_IN_SMS=blocks))
    limited = job(f"sums_with_config(most_blocks={blocks})", 4)
    flagged = job("sums()", 4, f"--prefer-plans --max-blocks {blocks}")
    plans = [{row["plan_id"] for row in outcome.rows} for outcome in (limited, flagged)]
    assert plans[0] == plans[1] != {row["plan_id"] for row in job("sums()", 4).rows}


def test_the_wiring_is_that_of_the_gpus_whatever_their_order(job):
    """On a DGX-1, GPUs 0 and 5 have no link, and 0 and 4 have one."""
    flags = "--prefer-plans -t dgx1"
    assert all_on_plans(job("sums_on_gpu(rank())", flags=flags, CUDA_VISIBLE_DEVICES="4,0"))
    hidden = {"CUDA_VISIBLE_DEVICES": "0", "last": {"CUDA_VISIBLE_DEVICES": "4"}}
    assert all_on_plans(job("sums_on_gpu(0)", flags=flags, **hidden))
    apart = job("sums_on_gpu(rank())", flags=flags, CUDA_VISIBLE_DEVICES="5,0")
    assert apart.count("on_plan") == 0 and len(apart.warnings) == 1


@pytest.mark.parametrize(
    "ranks, seed, flags",
    [
        (2, 0, "--prefer-plans -t dgx-h100"),
        (3, 1, f"--prefer-plans -t {PCIE}"),
        (5, 2, "--prefer-plans -t dgx1"),
        (8, 3, "--prefer-plans -t dgx1"),
        (4, 4, "-t dgx-h100"),
    ],
)
def test_an_outside_client_passes(job, outside_client, ranks, seed, flags):
    command = [*outside_client, f"--ranks={ranks}", f"--seed={seed}"]
    outcome = job.command([(flags, command, {})])
    on_plan, on_nccl = outcome.count("on_plan"), outcome.count("on_nccl")
    if "--prefer-plans" in flags:
        assert on_plan >= 0.7 * (on_plan + on_nccl)
    else:
        assert any(row["times"] for row in outcome.rows)
    assert not outcome.warnings
