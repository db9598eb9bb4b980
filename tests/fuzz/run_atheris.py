"""Fuzzes one target. Its arguments are the target's name, a corpus folder, and libFuzzer's own."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["disagg_server", "tests", "h11"]):
    from tests.fuzz.targets import TARGETS

_, name, corpus, *options = sys.argv
target, seeds = TARGETS[name]
for number, seed in enumerate(seeds):
    Path(corpus, f"seed-{number}").write_bytes(b"\x00\x06\x50" + seed)


def one_input(data):
    """The first three bytes say how to split the rest."""
    if len(data) > 3:
        target(data[3:], [size + 1 for size in data[:3]])


atheris.Setup([sys.argv[0], corpus, *options], one_input)
atheris.Fuzz()
