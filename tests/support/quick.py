"""`pytest --quick`: a run of under a minute, chosen by rules that new tests need not know of.

- A test that starts a process is skipped at that moment. So is every test of a browser, of etcd
  or of the real model, since each of those runs in a process.
- Only a few cases of a parametrised test run, and only one if it starts a proxy.
- A test that is still slow is marked `slow`, and left out.
"""

import asyncio
import multiprocessing.process
import subprocess
import zlib
from collections import defaultdict

import pytest

_CASES, _CASES_WITH_A_PROXY = 3, 1
_REASON = "starts a process, which --quick leaves out"


class QuickRun:
    """The pytest plugin that applies these rules."""

    def __init__(self):
        self._refused = False  # whether the current test has tried to start a process

    def pytest_collection_modifyitems(self, config, items):
        left_out = {item for item in items if item.get_closest_marker("slow")}
        cases = defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        for group in cases.values():
            # By a hash, so that the engines and transports are spread over the tests.
            group.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
            kept = _CASES_WITH_A_PROXY if "start" in group[0].fixturenames else _CASES
            left_out.update(group[kept:])
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._refused = False
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess.Popen, "__init__", self._refuse)
            patch.setattr(asyncio, "create_subprocess_exec", self._refuse)
            patch.setattr(multiprocessing.process.BaseProcess, "start", self._refuse)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        """Code that misses its process may fail on its way out, which is still a skip."""
        report = yield
        if self._refused and report.failed:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, _REASON)
        return report

    def _refuse(self, *args, **options):
        self._refused = True
        pytest.skip(_REASON)
