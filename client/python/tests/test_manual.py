"""Runs the `sh` blocks of each page. A `bash` block needs a cluster, a GPU or a build of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
WITH_A_SERVER = {"api", "fleet", "jobs", "operating", "profiling", "programs"}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```sh" in p.read_text()], ids=lambda p: p.stem
)
def test_the_commands_work(page, server, staged, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if page.stem in WITH_A_SERVER:
        environment["COLLSYNTH_SERVER"] = server
    for language, file, text in BLOCK.findall(page.read_text()):
        if file:
            (tmp_path / file).write_text(text)
        elif language == "sh":
            shell = ["bash", "-euxo", "pipefail", "-c", text]
            subprocess.run(shell, cwd=tmp_path, env=environment, check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if section:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
