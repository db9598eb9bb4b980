"""Running `plan` in the current folder."""

import json

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from tests.planner.profiles import saved_trace

# Six at once. Each takes 1 s to prefill, so a worker has time for two.
BURST = [(0, 1000, 1001)] * 6
TARGETS = ("--ttft_ms", "2100", "--itl_ms", "35", "--percentile", "100")


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def plan(*flags, rows=BURST):
    trace = ("--trace", saved_trace(rows), "--bursts") if rows else ()
    return invoke("plan", *trace, *TARGETS, *flags)


def data(*flags, **how):
    result = plan("--json", *flags, **how)
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == (0 if found["meets_targets"] else 3), result.stderr
    return found


def counts(found):
    return found["prefill"]["workers"], found["decode"]["workers"]


def steady(rate, *flags):
    return data("--rate", str(rate), "--isl", "1000", "--osl", "101", *flags, rows=None)
