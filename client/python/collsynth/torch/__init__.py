"""`python -m collsynth.torch train.py` runs a script's NCCL calls on plans, where those are faster.

Inside the script, `report()` tells which calls did.
"""

from ._report import Usage, report

__all__ = ["Usage", "report"]
