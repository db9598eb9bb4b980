from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from disagg_server.planner.manifest import Manifest
from tests.planner.planning import data, plan
from tests.planner.profiles import MANIFEST, saved


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_manifest_gets_the_counts_and_its_source_is_safe():
    Path("in.yaml").write_text(MANIFEST)
    data(saved(), "--manifest", "in.yaml")
    sized = Manifest.load("plan/manifest.yaml")
    assert [each.replicas for each in sized.info().workers] == [3, 2]
    assert "# stays" in sized.text
    assert "would be overwritten" in plan("p.json", "--manifest", "plan/manifest.yaml").stderr


def test_a_sim_worker_that_was_only_measured_is_launched_at_its_speeds():
    data(saved(engine="sim", simulated=True, step=lambda size, _: 0.009 + 0.001 * size))
    section = yaml.safe_load(Path("plan/config.yaml").read_text())["context_servers"]
    assert section["engine"] == "sim"
    assert section["sim"] == {
        "prefill_tokens_per_second": 1000,
        "decode_tokens_per_second": 100,
        "decode_doubles_at": 10,
    }


def test_the_report_is_one_file_and_escapes_what_it_was_given():
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.append(tag)
            assert not {"src", "href", "onload"} & dict(attributes).keys()

    seen = []
    data(saved('"><img onload=x>.json', model="<script>m</script>"))
    Tags().feed(text := Path("plan/report.html").read_text())
    assert seen.count("svg") == 6
    assert not {"script", "img", "link"} & set(seen)
    assert "&lt;script&gt;m" in text


def test_a_config_of_the_users_own_is_not_overwritten():
    Path("config.yaml").write_text("port: 1")
    assert "config.yaml would be overwritten" in plan(saved(), "-o", ".").stderr
    assert Path("config.yaml").read_text() == "port: 1"


@pytest.mark.parametrize("name", ["config.yaml", "manifest.yaml"])
def test_a_file_that_was_edited_since_is_not_overwritten(name):
    Path("in.yaml").write_text(MANIFEST)
    for _ in range(2):
        data(saved(), "--manifest", "in.yaml")
    file = Path("plan", name)
    file.write_text(edited := file.read_text() + "# mine\n")
    assert f"{name} would be overwritten" in plan("p.json", "--manifest", "in.yaml").stderr
    assert file.read_text() == edited


def test_an_earlier_plans_manifest_goes_but_the_users_own_stays():
    Path("in.yaml").write_text(MANIFEST)
    data(saved(), "--manifest", "in.yaml")
    data("p.json")
    file = Path("plan/manifest.yaml")
    assert not file.exists()
    file.write_text("mine")
    data("p.json")
    assert "would be overwritten" in plan("p.json", "--manifest", "in.yaml").stderr
    assert file.read_text() == "mine"


def test_a_manifest_that_cannot_be_sized_leaves_no_half_of_a_plan():
    Path("in.yaml").write_text(MANIFEST)
    result = plan(saved(gpus=13), "--manifest", "in.yaml", "--gpus_per_node", "8")
    assert (result.exit_code, "Plan: 3 x tp13" in result.stdout) == (1, True)
    assert not Path("plan").exists()


def test_a_manifest_of_other_workers_than_those_measured_gets_a_warning():
    Path("in.yaml").write_text(MANIFEST)
    assert "Warning" not in plan(saved(engine="vllm"), "--manifest", "in.yaml").stderr
    said = plan(saved(engine="sglang", model="big"), "--manifest", "in.yaml").stderr
    assert "The manifest runs m, but p.json measured big." in said
    assert "The manifest runs vllm, but p.json measured sglang." in said


def test_a_mixed_parallelism_is_not_written_as_tensor_parallelism():
    Path("in.yaml").write_text(MANIFEST)
    result = plan(saved(gpus=4, parallelism="mixed"), "--manifest", "in.yaml")
    assert "decode workers keep their parallelism" in result.stderr
    assert "parallel" not in Path("plan/config.yaml").read_text()
    replicas = MANIFEST.replace("replicas: 1", "replicas: 3", 1).replace("as: 1", "as: 2")
    assert Path("plan/manifest.yaml").read_text() == replicas
