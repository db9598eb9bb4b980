"""`fetch_model`, against a stand-in for the Hub."""

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.cpu.download import fetch_model
from tests.support.model_hub import run, serving
from tests.support.tiny_models import write_model

FETCH = """
import sys
from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.cpu.download import fetch_model
assert "numpy" not in sys.modules
for name in sys.argv[1:]:
    try:
        print(*sorted(path.name for path in fetch_model(name).iterdir()))
    except StartupError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        yield server


def fetch(hub, *names, **env):
    return run(hub, FETCH, *names, **env).stdout.splitlines()


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror-with-bare-404s"])
def test_only_the_needed_files_are_fetched_and_only_once(hub, is_mirror):
    hub.is_mirror = is_mirror
    folder = write_model(hub.folder / "sharded", "f16-sharded-linear-rope")
    needed = " ".join(sorted(path.name for path in folder.iterdir()))
    (folder / "pytorch_model.bin").write_text("large")
    assert fetch(hub, "owner/sharded") == [needed]
    hub.paths.clear()
    assert fetch(hub, "owner/sharded") == [needed]
    assert hub.paths == []


def test_each_failure_names_its_cause(hub):
    write_model(hub.folder / "other", "f32-untied", model_type="gpt2")
    (write_model(hub.folder / "pickled", "f32-untied") / "model.safetensors").unlink()
    other, pickled, absent, malformed = fetch(
        hub, "owner/other", "owner/pickled", "owner/absent", "a/b/c"
    )
    assert "model_type='gpt2'" in other
    assert not [path for path in hub.paths if "/other/" in path and "safetensors" in path]
    assert "has no model.safetensors" in pickled
    assert "no such model" in absent
    assert "neither a folder nor a name" in malformed
    assert "not cached" in fetch(hub, "owner/absent", HF_HUB_OFFLINE="1")[0]


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        fetch_model(str(tmp_path / "absent"))
