"""Waits, endings and memory."""

from pathlib import Path

import pytest

MISSED = "a rank was late for the race, or a process of the job has ended"


def test_a_plan_waits_for_a_late_rank_for_longer_than_any_of_our_deadlines_in_a_kernel(job):
    assert job("late_rank(35, is_new_size=False)").count("on_nccl") == 0


def test_a_rank_that_is_late_for_a_race_only_puts_it_off(job):
    outcome = job("late_rank(23, is_new_size=True)")
    assert (outcome.count("on_nccl"), outcome.count("on_plan")) == (2, 6)
    assert outcome.reasons() == {MISSED}
    assert not outcome.warnings


def test_without_the_maker_of_its_id_a_group_keeps_its_plans_and_gets_no_more(job):
    outcome = job("child_that_outlives_rank_0()", "abc")
    routes = sorted((row["max_size"], row["on_plan"], row["on_nccl"]) for row in outcome.rows)
    assert routes == [(4000, 2, 0)] * 2 + [(36_000, 0, 3)] * 2
    assert outcome.reasons() == {MISSED}
    assert not outcome.warnings


@pytest.mark.parametrize("how", ["abort", "revoke", "shrink"])
def test_a_wait_can_be_ended(job, how):
    assert job(f"ended_while_waiting({how!r})", 3).count("on_nccl") == 0


def test_an_abort_ends_the_waits_of_communicators_that_share_resources(job):
    outcome = job("abort_of_a_parent_that_shares()", NCCL_COMM_SPLIT_SHARE_RESOURCES=1)
    assert outcome.count("on_plan") == 3


def test_memory_is_limited_and_comes_back(job):
    before = set(Path("/dev/shm").glob("collsynth-*"))
    assert job("memory_comes_back()").count("on_nccl") == 0
    outcome = job("many_communicators(10)")
    assert (outcome.count("on_plan"), outcome.count("on_nccl")) == (16, 4)
    assert len(outcome.warnings) == 1
    assert set(Path("/dev/shm").glob("collsynth-*")) <= before
