"""Runs a script under PyTorch's profiler. Usage: traced.py TRACE_FOLDER SCRIPT [ARGUMENT ...]"""

import os
import runpy
import sys

from torch.profiler import ProfilerActivity, profile

_, folder, *sys.argv = sys.argv
sys.path[0] = os.path.dirname(sys.argv[0])
with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
    runpy.run_path(sys.argv[0], run_name="__main__")
os.makedirs(folder, exist_ok=True)
trace.export_chrome_trace(f"{folder}/rank{os.environ['RANK']}.json")
