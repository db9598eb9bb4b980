"""Writes surface.yaml from the `disagg_server` that is on the path: see scripts/record-released."""

import asyncio
import sys
import tempfile
from pathlib import Path

import yaml

from tests.released import declared, observed

SURFACE = Path(__file__).with_name("surface.yaml")
DECLARED = {
    "programs and extras": declared.installed_names,
    "commands and flags": declared.commands,
    "proxy config keys": declared.proxy_config_keys,
    "worker config keys": declared.worker_config_keys,
    "profile fields": declared.profile_fields,
    "disagg_server.planner.manifest": declared.manifest_api,
}
NAMED_IN_SOURCE = "environment variables and error codes"


def main(commit):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sections = {title: read() for title, read in DECLARED.items()}
        sections[NAMED_IN_SOURCE] = declared.named_in_source()
        sections["JSON output of the tools"] = observed.tool_output(folder)
        sections["worker routes"] = observed.worker_routes(folder)
        sections |= asyncio.run(observed.proxy_surface(folder))
        surface = {title: _shortest(set(lines)) for title, lines in sections.items()}
    head = f"# The public surface of commit {commit}, written by scripts/record-released.\n"
    SURFACE.write_text(head + yaml.safe_dump(surface, sort_keys=False, width=200))


def _shortest(lines):
    """A line that gives a field's type makes the one with only its name redundant."""
    return sorted(lines - {line.rpartition(" (")[0] for line in lines})


if __name__ == "__main__":
    main(sys.argv[1])
