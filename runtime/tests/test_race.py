"""The race decides, and all ranks get the same verdict."""

SLOW = 200_000
# A small sum on eight GPUs, for which a plan is predicted to be worth a race.
SUMS = {"program": "sums(counts=[1000, 1000])", "ranks": 8, "flags": "-t dgx1"}


def test_a_quicker_plan_is_kept_and_a_rerun_takes_that_verdict(job):
    first = job(**SUMS, STAND_IN_NCCL_DELAY_US=SLOW, COLLSYNTH_REPORT=1)
    assert (first.count("on_plan"), first.count("on_nccl")) == (16, 0)
    [times] = {tuple(row["times"].values()) for row in first.rows}
    line = "allreduce sum int32 of 3.91 KiB: 2 on a plan, 0 on NCCL; measured"
    assert first.said.count(line) == 8

    again = job(**SUMS, STAND_IN_KERNEL_DELAY_US=SLOW)
    assert again.count("on_nccl") == 0
    assert {tuple(row["times"].values()) for row in again.rows} == {(*times[:-1], True)}

    for change in [{"STAND_IN_NCCL_VERSION": 22809}, {"NCCL_ALGO": "Tree"}]:
        assert job(**SUMS, STAND_IN_KERNEL_DELAY_US=SLOW, **change).count("on_plan") == 0


def test_a_plan_that_is_slow_on_one_rank_loses_on_all(job):
    outcome = job(**SUMS, last={"STAND_IN_KERNEL_DELAY_US": SLOW})
    assert (outcome.count("on_plan"), outcome.count("on_nccl")) == (0, 16)
    assert outcome.reasons() == {"the plan was not 10% faster in the race"}
    assert not outcome.warnings


def test_a_plan_that_is_wrong_on_one_rank_loses_on_all_whatever_the_cache_says(job):
    assert job(**SUMS, STAND_IN_NCCL_DELAY_US=SLOW).count("on_nccl") == 0
    for flags in ["-t dgx1", "-t dgx1 --prefer-plans"]:
        outcome = job(**SUMS | {"flags": flags}, STAND_IN_NCCL_DELAY_US=SLOW, STAND_IN_WRONG_GPU=5)
        assert (outcome.count("on_plan"), outcome.count("on_nccl")) == (0, 16)
        assert outcome.reasons() == {"a plan's result differs from NCCL's"}
        assert len(outcome.warnings) == 1


def test_a_damaged_cache_is_an_empty_one(job):
    job(**SUMS, STAND_IN_NCCL_DELAY_US=SLOW)
    files = [
        file for kind in ("plans", "kernels", "verdicts") for file in job.cache.glob(kind + "/*")
    ]
    assert len(files) == 3
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    outcome = job(**SUMS, STAND_IN_NCCL_DELAY_US=SLOW)
    assert outcome.count("on_nccl") == 0
    assert not any(row["times"]["cached"] for row in outcome.rows)
