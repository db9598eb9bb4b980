"""System programs that some tests start."""

import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, except in CI, where it fails."""
    found = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if found is None:
        required = os.environ.get("DISAGG_REQUIRE_PROGRAMS")
        (pytest.fail if required else pytest.skip)(f"{name} is not installed")
    return found
