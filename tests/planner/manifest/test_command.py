"""`disagg-server manifest`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.planner.manifest import Manifest, Parallelism
from tests.planner.manifest.build import one_worker

ANCHORS = Path(__file__).parent / "files/anchors.yaml"


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(ANCHORS, tmp_path))


def run(*arguments):
    return CliRunner().invoke(main, ["manifest", *map(str, arguments)], catch_exceptions=False)


def test_it_prints_the_edit(file):
    source = Manifest.load(file)
    assert run(file).stdout == source.text
    converted = source.for_profiling("decode", Parallelism("dep", 16), gpus_per_node=8)
    assert run(file, "--target=decode", "--dep=16", "--gpus-per-node=8").stdout == converted.text
    sized = Manifest(run(file, "--role=decode", "--tep=2", "--replicas=0").stdout).info().workers
    assert [(str(each.parallelism), each.replicas) for each in sized] == [("tp8", 2), ("tep2", 0)]
    assert run(file, "--moe", "--tep=2").stdout == run(file, "--tep=2").stdout != ""


def test_info_with_a_log(file, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\xff progress\r\nINFO GPU KV cache size: 1,000 tokens\r\n")
    assert run(file, "--dep=8", "--info", "--log", log).stdout == (
        "Deployment   anchors (nvidia.com/v1alpha1)\n"
        "Backend      vllm\n"
        "Model        acme/tiny-moe\n"
        "Port         9001\n"
        "KV capacity  8000 tokens\n"
        "\n"
        "Worker  Role     Replicas  Parallelism  Nodes  GPUs per node\n"
        "first   prefill  2         dep8         2      4\n"
        "second  decode   2         dep8         2      4\n"
    )
    data = json.loads(run(file, "--info", "--json", "--role=prefill", "--log", log).stdout)
    assert data["kv_capacity"] == 1000
    assert data["workers"][0]["parallelism"] == {"kind": "tp", "gpus": 8}


def test_info_needs_a_model(file):
    one_worker("vllm", "--model", "$(ELSEWHERE)").save(file)
    result = run(file, "--info")
    assert result.exit_code == 1
    assert "The model cannot be found" in result.stderr


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--sweep=3:8"], "decode-tp4 decode-tp8 prefill-tp4 prefill-tp8"),
        (["--sweep=8:8", "--moe", "--target=decode"], "decode-dep8 decode-tep8"),
    ],
)
def test_a_sweep_writes_every_candidate(file, options, names):
    folder = file.parent / "new/sweep"
    printed = run(file, *options, "-o", folder).stdout.splitlines()
    assert sorted(printed) == [f"{folder}/{name}.yaml" for name in names.split()]
    infos = {path.stem: Manifest.load(path).info() for path in folder.iterdir()}
    assert all(name.endswith(f"-{info.workers[0].parallelism}") for name, info in infos.items())
    assert len({info.name for info in infos.values()}) == len(printed)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_in_place_keeps_the_encoding_the_mode_and_a_link(file, encoding):
    text = file.read_text().replace("\n", "\r\n")
    file.write_bytes(text.encode(encoding))
    file.chmod(0o600)
    link = file.with_name("link.yaml")
    link.symlink_to(file)
    assert run(link, "--role=decode", "--replicas=7", "-o", link).stdout == ""
    expected = Manifest(text).with_replicas(7, role="decode").text
    assert file.read_bytes() == expected.encode(encoding)
    assert (file.stat().st_mode & 0o777, link.is_symlink()) == (0o600, True)


def test_a_failure_leaves_the_input_and_nothing_else(file, monkeypatch):
    assert "do not split evenly" in run(file, "--tp=9", "--gpus-per-node=8", "-o", file).stderr
    assert run(file, "--sweep=1:16", "--gpus-per-node=6", "-o", file.parent / "out").exit_code == 1

    def fill_the_disk(path, data):
        with path.open("wb") as stream:
            stream.write(data[:10])
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "No space left" in run(file, "--tp=2", "-o", file).stderr
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == ANCHORS.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tp=2 --dep=2", "--tp cannot go with --dep"),
        ("--target=decode --role=decode --tp=2", "--target cannot go with --role"),
        ("--gpus-per-node=4", "--gpus-per-node needs --tp or"),
        ("--log=x", "--log needs --info"),
        ("--sweep=1:8", "--sweep needs --output"),
        ("--sweep=8 -o x", "must be MIN:MAX"),
        ("--sweep=5:7 -o x", "no power of two from 5 to 7"),
        ("--sweep=1:1 -o anchors.yaml", "Cannot make the folder"),
        ("--replicas=2", "no role was given"),
        ("--info --log=absent", "Cannot read absent: No such file"),
        ("-o .", "Cannot write .: Is a directory"),
        ("-o absent/x", "Cannot write absent/x: No such file"),
    ],
)
def test_a_mistake_is_named(file, monkeypatch, options, message):
    monkeypatch.chdir(file.parent)
    result = run(file, *options.split())
    assert result.exit_code
    assert message in result.stderr
