"""Which NVRTC compiles the kernel. A real one's code says that it is for a GPU."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import STAND_IN

WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"
CUDA_MACHINE = (190).to_bytes(2, "little")


def compiled_for_real(job):
    [kernel] = job.cache.glob("kernels/*")
    image = kernel.read_bytes()
    return image[image.index(b"\x7fELF") :][18:20] == CUDA_MACHINE


@pytest.fixture(params=["cuda_nvrtc/lib/libnvrtc.so.12", "cu13/lib/libnvrtc.so.13"])
def nvrtc(request):
    if not (WHEELS / request.param).exists():
        pytest.skip("that wheel is not installed")
    return WHEELS / request.param


def test_the_variable_wins_over_the_loaders_path(job, nvrtc):
    assert job("sums(counts=[8])", COLLSYNTH_NVRTC=nvrtc).count("on_nccl") == 0
    assert compiled_for_real(job)


def test_without_the_variable_the_loaders_path_counts(job):
    assert job("sums(counts=[8])").count("on_nccl") == 0
    assert not compiled_for_real(job)


def test_the_one_beside_the_jobs_wheels_is_found_and_a_stray_one_is_not(job, nvrtc, tmp_path):
    path = subprocess.check_output([STAND_IN, "printenv", "LD_LIBRARY_PATH"], text=True)
    built, others = Path(path.strip().split(":")[0]), tmp_path / "others"
    shutil.copytree(built, others, symlinks=True)
    (others / "libnvrtc.so.13").rename(others / "libnvrtc.so")
    wheel = tmp_path / "nvidia/nccl/lib/libother.so"
    wheel.parent.mkdir(parents=True)
    subprocess.run(["gcc", "-shared", "-x", "c", "/dev/null", "-o", wheel], check=True)
    (tmp_path / "nvidia" / nvrtc.parents[1].name).symlink_to(nvrtc.parents[1])

    program = f"from jobs import *; ctypes.CDLL('{wheel}'); sums(counts=[8])"
    command = ["env", f"LD_LIBRARY_PATH={others}", sys.executable, "-c", program]
    ranks = [("--prefer-plans", command, {"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    assert job.command(ranks).count("on_plan") == 2
    assert compiled_for_real(job)
