"""A pytest plugin for CI: a test that skips itself fails, unless `--may-skip` matches its reason."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--may-skip", action="append", default=[], metavar="REGEX", help="a reason that is accepted")


def _refuse_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(re.search(pattern, reason) for pattern in config.getoption("--may-skip")):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nCI must run this test. Install what it needs, or excuse it in noxfile.py."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)
