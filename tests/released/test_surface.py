"""Nothing that was released has gone. surface.yaml lists it, a promise to a line.

Adding to the surface needs no change here. If a test fails, restore what it names.
"""

import pytest
import yaml

from disagg_server.cli.check import check
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.planner.manifest import Manifest
from tests.released import declared, observed
from tests.released.record import DECLARED, NAMED_IN_SOURCE, SURFACE

RELEASED = yaml.safe_load(SURFACE.read_text())
# No client or config can miss these. docs/upgrading.md mentions both.
RETIRED = {
    "unsupported_when_disaggregated",  # the requests that got this error are now served
    "TRTLLM_USE_MPI_KVCACHE",  # it was only set, for TensorRT-LLM, and never read
}


def missing(section, current):
    assert RELEASED[section]
    return sorted(set(RELEASED[section]).difference(current))


@pytest.mark.parametrize("section", DECLARED)
def test_declarations(section):
    assert missing(section, DECLARED[section]()) == []


def test_environment_variables_and_error_codes():
    assert missing(NAMED_IN_SOURCE, declared.source_strings() | RETIRED) == []


@pytest.mark.slow
def test_the_tools_json_output(tmp_path):
    """`plan` reads a profile of version 1 for it."""
    assert missing("JSON output of the tools", observed.tool_output(tmp_path)) == []


def test_the_workers_routes(tmp_path):
    assert missing("worker routes", observed.worker_routes(tmp_path)) == []


async def test_the_proxys_routes_metrics_and_timing_files(tmp_path):
    current = await observed.proxy_surface(tmp_path)
    assert [line for section, lines in current.items() for line in missing(section, lines)] == []


def test_a_removed_flag_key_or_method_is_noticed(monkeypatch):
    monkeypatch.setattr(check, "params", [p for p in check.params if "--json" not in p.opts])
    monkeypatch.delitem(ProxySettings.model_fields, "admin_key")
    monkeypatch.delattr(Manifest, "save")
    gone = {line for section, read in DECLARED.items() for line in missing(section, read())}
    assert {"check --json", "proxy.admin_key", "Manifest.save"} <= gone
