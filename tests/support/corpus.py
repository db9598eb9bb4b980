"""Other projects' files, which are not kept in this repository."""

import os
from pathlib import Path

import pytest


def corpus_files(pattern):
    """Parameters for a test: the files in DISAGG_CORPUS that match `pattern`.

    Without the variable the test is skipped. If it names the wrong place, collection fails.
    """
    folder = os.environ.get("DISAGG_CORPUS")
    if not folder:
        reason = f"DISAGG_CORPUS does not name a folder with {pattern}"
        return [pytest.param(None, id="corpus", marks=pytest.mark.skip(reason=reason))]
    paths = sorted(Path(folder).glob(pattern))
    assert paths, f"DISAGG_CORPUS is {folder}, which has no {pattern}"
    return [pytest.param(path, id=path.stem) for path in paths]
