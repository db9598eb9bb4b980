"""However an editor saved a file, it means the same."""

import pytest

from disagg_server.common.config.load import load_config

CLEAN = """\
port: 9000
context_servers:
  num_instances: 1
  max_batch_size: 16
  router:
    type: load_balancing
  urls:
    - localhost:8001
generation_servers:
  max_batch_size: 16
"""
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "tabs after colons": CLEAN.replace(": ", ":\t").encode(),
    "trailing tabs": CLEAN.replace("\n", "\t\n\t\n\t# note\n").encode(),
    "quoted numbers": CLEAN.replace("9000", '"9000"').replace("16", "'16'").encode(),
    "upper case": CLEAN.replace("load_balancing", "Load_Balancing").encode(),
    "document markers": f"---\n{CLEAN}---\n".encode(),
    "a key repeated with its value": f"{CLEAN}port: 9000\n".encode(),
}


def load(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    return load_config(tmp_path / "config.yaml", {})


@pytest.mark.parametrize("way", SAVED)
def test_same_result_as_a_clean_file(tmp_path, way):
    loaded = load(tmp_path, SAVED[way])
    assert loaded == load(tmp_path, CLEAN.encode())
    assert (loaded.config.port, loaded.warnings) == (9000, [])


def test_a_merged_key_may_be_overridden(tmp_path):
    content = b"""
context_servers: &base {max_seq_len: 64, urls: [a:1]}
generation_servers: {<<: *base, urls: [b:1]}
"""
    generation = load(tmp_path, content).config.generation
    assert (generation.urls, generation.worker_args) == (("http://b:1",), {"max_seq_len": 64})
