"""Starts Python anew with the library preloaded, which only a new process can have."""

import re
import sys

from .._native import launch


def interpreter_flags() -> list[str]:
    """What stands before `-m collsynth.torch`, such as the `-u` that torchrun gives."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    # The `m` may be the last of several letters, as in `-um`.
    if flags and (letters := re.fullmatch("-([a-zA-Z]*)m", flags[-1])):
        flags[-1:] = [f"-{letters[1]}"] if letters[1] else []
    return flags


sys.exit(launch(sys.executable, interpreter_flags(), sys.argv[1:]))
