"""Hooks for a conftest.py: under COLLSYNTH_NO_SKIPS, a test or a file that skips fails."""

import os

import pytest


def strict(report):
    if report.skipped and os.environ.get("COLLSYNTH_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"no test may skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return strict((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return strict((yield))
