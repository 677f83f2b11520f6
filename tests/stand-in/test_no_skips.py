import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("suite", ["client/python/tests", "runtime/tests", "tests/stand-in"])
@pytest.mark.parametrize("skip", ["def test(): pytest.skip()", "pytest.importorskip('absent')"])
def test_a_skip_fails_where_none_is_allowed(suite, skip, tmp_path):
    (tmp_path / "test_skips.py").write_text(f"import pytest\n{skip}\n")
    command = [sys.executable, "-m", "pytest", "-p", "conftest"]
    for strict, said in [("", "1 skipped"), ("1", "no test may skip")]:
        variables = os.environ | {"PYTHONPATH": str(ROOT / suite), "COLLSYNTH_NO_SKIPS": strict}
        ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, check=False)
        assert said in ran.stdout.decode()
    assert ran.returncode
