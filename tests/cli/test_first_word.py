"""A first word that is not a command is a model, unless it is nearly a command."""

import sys

import pytest

from disagg_server.cli import trtllm_serve
from disagg_server.cli.main import main


@pytest.fixture(params=["disagg-server", "trtllm-serve"])
def run(request, monkeypatch, capsys):
    """Returns the exit status and all that was printed."""
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)

    def run(*args):
        monkeypatch.setattr(sys, "argv", [request.param, *args])
        with pytest.raises(SystemExit) as ending:
            main() if request.param == "disagg-server" else trtllm_serve.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("model", ["gpt2", "sim", "org/serve", "./check", "llama", "phi"])
def test_a_model(run, model):
    status, output = run(model, "--help")
    assert status == 0
    assert "Run one worker." in output


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("server", "serve"),
        ("Serve", "serve"),
        ("disagregated", "disaggregated"),
        ("disagg", "disaggregated"),
        ("disaggregated-mpi-worker", "disaggregated_mpi_worker"),
        ("dynamo_worker", "dynamo-worker"),
        ("chekc", "check"),
        ("help", "--help"),
    ],
)
def test_a_near_miss(run, word, meant):
    status, output = run(word, "--help")
    assert status == 2
    assert f"Did you mean `{meant}`?" in output
    assert run("serve", word, "--help")[0] == 0


def test_a_folder_is_a_model_whatever_its_name(run, tmp_path, monkeypatch):
    (tmp_path / "server").mkdir()
    monkeypatch.chdir(tmp_path)
    assert run("server", "--help")[0] == 0
