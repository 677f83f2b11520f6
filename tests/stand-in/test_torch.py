import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.torch
def test_pytorch_runs_on_the_stand_ins_alone(stand_in):
    modes = ["collectives", "graph", "ddp", "fsdp"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    job = [stand_in, *torchrun, Path(__file__).with_name("torch_job.py"), *modes]
    printed = subprocess.run(job, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout
    assert printed.splitlines() == [f"{mode}: ok" for mode in modes]
