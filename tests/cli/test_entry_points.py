"""The installed commands, each in a process of its own."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from disagg_server import __version__
from tests.support.worker_process import without

SCRIPTS = Path(sysconfig.get_path("scripts"))


def run(command, *args, **env):
    argv = [SCRIPTS / command, *args]
    return subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=60)


@pytest.fixture
def install_tensorrt_llm(tmp_path):
    def install(source):
        commands = tmp_path / "tensorrt_llm/commands"
        commands.mkdir(parents=True)
        (commands.parent / "__init__.py").touch()
        (commands / "serve.py").write_text(source)
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    return install


THEIR_CLI = "import sys\ndef main():\n    print('theirs', *sys.argv[1:])\n    sys.exit(7)\n"


def test_version():
    assert run("disagg-server", "--version").stdout == f"disagg-server, version {__version__}\n"


def test_help_lists_the_commands_without_importing_what_they_run():
    argv = [sys.executable, "-X", "importtime", "-m", "disagg_server", "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    listed = [line.split()[0] for line in result.stdout.split("Commands:\n")[1].splitlines()]
    assert {"up", "disaggregated", "serve", "check"} <= set(listed)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"fastapi", "httpx", "numpy", "pydantic", "uvicorn"}


@pytest.mark.parametrize("args", ["serve m --tp_size 2", "m", "disaggregated_mpi_worker -c f"])
def test_trtllm_serve_hands_over_to_tensorrt_llm(install_tensorrt_llm, args):
    result = run("trtllm-serve", *args.split(), **install_tensorrt_llm(THEIR_CLI))
    assert (result.returncode, result.stdout) == (7, f"theirs {args}\n")


def test_trtllm_serve_keeps_disaggregated(install_tensorrt_llm):
    env = install_tensorrt_llm("raise SystemExit('imported')")
    result = run("trtllm-serve", "disaggregated", "-c", "absent.yaml", **env)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: absent.yaml: cannot read the file")


@pytest.mark.parametrize(
    ("args", "said"),
    [("check -h", "Usage"), ("m --engine=sim -h", "Usage"), ("embedings m", "`embeddings`")],
)
def test_trtllm_serve_keeps_what_tensorrt_llm_would_misread(install_tensorrt_llm, args, said):
    result = run("trtllm-serve", *args.split(), **install_tensorrt_llm(THEIR_CLI))
    assert said in result.stdout + result.stderr


def test_a_broken_tensorrt_llm_is_reported(install_tensorrt_llm):
    result = run("trtllm-serve", "m", **install_tensorrt_llm("raise ImportError('no libcuda')"))
    assert result.returncode == 1
    assert result.stderr.startswith("Error: TensorRT-LLM is installed, but cannot be loaded: no l")


def test_without_tensorrt_llm_an_unknown_word_is_a_model(tmp_path):
    env = without(tmp_path, "tensorrt_llm")
    assert run("trtllm-serve", "org/m", "--help", **env).stdout.startswith(
        "Usage: trtllm-serve serve "
    )
    ours = run("trtllm-serve", "disaggregated_mpi_worker", "--help", **env).stdout
    assert ours.startswith("Usage: trtllm-serve disaggregated_mpi_worker ")


def test_without_tensorrt_llm_its_own_commands_are_not_models(tmp_path):
    result = run("trtllm-serve", "mm_embedding_serve", "m", **without(tmp_path, "tensorrt_llm"))
    assert result.returncode == 1
    assert "Install tensorrt_llm" in result.stderr


THEIR_CLICK_CLI = """
import click
@click.group()
def main(): pass
@main.command()
@click.argument("model")
@click.option("--server_role")
@click.option("--served_model_name")
@click.option("--log-interval")
@click.option("--trust_remote_code", is_flag=True)
def serve(**options): print(*(options[key] for key in sorted(options)))
"""


def test_tensorrt_llm_gets_flags_in_its_own_spelling(install_tensorrt_llm):
    args = "serve --trust-remote-code a-b --server-role decode --served-model-name=c-d_e"
    env = install_tensorrt_llm(THEIR_CLICK_CLI)
    result = run("trtllm-serve", *args.split(), "--log_interval", "5", **env)
    assert result.stdout == "5 a-b c-d_e generation True\n", result.stderr
