"""Waits, endings and memory."""

from pathlib import Path

import pytest


def test_a_plan_waits_for_a_late_rank_for_longer_than_any_of_our_deadlines_in_a_kernel(job):
    assert job("late_rank(35, is_new_size=False)").count("on_nccl") == 0


def test_a_rank_that_is_late_for_a_race_only_puts_it_off(job):
    outcome = job("late_rank(23, is_new_size=True)")
    assert (outcome.count("on_nccl"), outcome.count("on_plan")) == (2, 6)
    assert outcome.reasons() == {"the ranks did not all come to the race in time"}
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
