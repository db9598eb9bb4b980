"""CI never runs the interop checks, and few benchmarks, but each must at least still load."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("package", "command"), [("benchmarks", "overhead"), ("interop", "vllm")])
def test_every_subcommand_loads(package, command):
    done = subprocess.run(
        [sys.executable, "-m", package, "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert command in done.stdout
