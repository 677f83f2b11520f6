"""When in doubt, all ranks take NCCL, and one warning says why."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "trouble, cause",
    [
        ({"STAND_IN_NO_PEER": "all"}, "no peer access"),
        ({"STAND_IN_NO_PEER": "1"}, "no peer access"),
        ({"NCCL_P2P_DISABLE": 1}, "turned peer access off"),
        ({"NCCL_LAUNCH_ORDER_IMPLICIT": 1}, "NCCL_LAUNCH_ORDER_IMPLICIT is set"),
        ({"last": {"STAND_IN_NO_IPC": 1}}, "through IPC"),
        ({"last": {"STAND_IN_MEMORY_MIB": 100}}, "could not allocate memory"),
        ({"last": {"COLLSYNTH_NVRTC": "/no/libnvrtc.so.13"}}, "/no/libnvrtc.so.13"),
        ({"STAND_IN_NVRTC_FAILS": 1}, "NVRTC cannot compile"),
        ({"last": {"STAND_IN_NO_NVML": 1}}, "NVML cannot be loaded"),
        ({"STAND_IN_NCCL_VERSION": 30000}, "30000, is unknown"),
        ({"last": {"flags": ""}}, "disagree on --prefer-plans"),
        ({"last": {"flags": "--prefer-plans --max-blocks 4"}}, "disagree on --max-blocks"),
        ({"last": {"flags": "--prefer-plans -t dgx1"}}, "disagree on the topology"),
        ({"last": {"flags": None}}, "run without collsynth"),
        ({"last": {"COLLSYNTH_DISABLE": 1}}, "run without collsynth"),
        ({"last": {"COLLSYNTH_JOB_DIR": "/no/job"}}, "/no/job/job.json cannot be read"),
    ],
    ids=str,
)
def test_one_warning_names_the_cause(job, trouble, cause):
    outcome = job("sums(world('first')); sums(world('second'))", 3, **trouble)
    assert outcome.count("on_plan") == 0
    [warning] = outcome.warnings
    assert cause in warning
    assert "panicked" not in outcome.said


@pytest.mark.parametrize("cards", ["l40s --peer-access no", "rtx4090"])
def test_cards_that_are_said_to_lack_peer_access_take_nccl(job, cards):
    matrix = Path(__file__).with_name("pcie.txt")
    outcome = job("sums()", flags=f"--prefer-plans -t {matrix} --gpu-model {cards}")
    assert outcome.count("on_plan") == 0
    assert all("no peer access" in reason for reason in outcome.reasons())


def test_a_non_blocking_communicator_is_left_alone(job):
    [warning] = job("sums_with_config(blocking=0)").warnings
    assert "non-blocking" in warning


def test_mistakes_and_the_jobs_own_operators_reach_nccl(job):
    assert job("calls_that_are_not_ours()").reasons() == {
        "the root or the count is out of range",
        "the operator is the job's own",
    }


def test_a_cache_that_cannot_be_written_is_not_needed(job):
    program = "os.environ['COLLSYNTH_CACHE_DIR'] = '/proc/none'; sums()"
    assert job(program).count("on_nccl") == 0


def test_a_program_sees_only_the_functions_that_its_nccl_has(job, tmp_path):
    """The second NCCL is left alone, and RTLD_NEXT still means the caller's next."""
    (tmp_path / "old.c").write_text(
        "#define _GNU_SOURCE\n#include <dlfcn.h>\n"
        "int ncclGetVersion(int* version) { *version = 21800; return 0; }\n"
        "int ncclGroupStart(void) { return 42; }\n"
        'int finds_itself(void) { return dlsym(RTLD_DEFAULT, "finds_itself") != 0; }\n'
    )
    for name in ("first.so", "second.so"):
        subprocess.run(["gcc", "-shared", "-fPIC", "old.c", "-o", name], cwd=tmp_path, check=True)
    program = f"""
from ctypes import *
everything, address = CDLL(None), lambda function: cast(function, c_void_p).value
assert hasattr(everything, "collsynth_report") and not hasattr(everything, "ncclGroupStart")
first, second = CDLL("{tmp_path}/first.so"), CDLL("{tmp_path}/second.so")
assert not hasattr(first, "ncclAlltoAll") and first.finds_itself()
assert address(first.ncclGroupStart) == address(everything.ncclGroupStart)
assert address(second.ncclGroupStart) != address(everything.ncclGroupStart)
assert first.ncclGroupStart() == second.ncclGroupStart() == 42
"""
    ours_alone = 'LD_PRELOAD=${LD_PRELOAD%%[: ]*} exec "$@"'
    job.command([("", ["sh", "-c", ours_alone, "-", sys.executable, "-c", program], {})])
