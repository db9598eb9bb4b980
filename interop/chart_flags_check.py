"""`scripts/interop chart-flags`: the Helm chart's workers, read by their engines' own parsers."""

import json
import os
from pathlib import Path

import click
import yaml

from benchmarks.envs import InstallError
from benchmarks.failures import Failed
from interop import sglang_servers, vllm_servers
from interop.deploy_programs import ensure_helm
from interop.namespace import run

_ROOT = Path(__file__).resolve().parent.parent
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Each script takes a JSON list of argument lists, and starts no server.
_VLLM = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
for arguments in json.loads(sys.argv[1]):
    assert parser.parse_args(["serve", *arguments]).kv_transfer_config.kv_role
"""
_SGLANG = """
import argparse, json, runpy, sys
runpy.run_path(sys.argv[2])
from sglang.srt.server_args import ServerArgs
from sglang.srt.disaggregation.kv_events import KVEventsConfig
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
for arguments in json.loads(sys.argv[1]):
    assert KVEventsConfig.from_cli(parser.parse_args(arguments).kv_events_config).replay_endpoint
"""


@click.command("chart-flags")
def chart_flags() -> None:
    """Give the Helm chart's vLLM and SGLang flags to the real engines' parsers."""
    try:
        chart, values = (
            _ROOT / "deploy/helm/disagg-server",
            "deploy/helm/examples/every-option.yaml",
        )
        rendered = run(ensure_helm() / "helm", "template", chart, f"--values={_ROOT / values}")
        for version in vllm_servers.VERSIONS:
            python = vllm_servers.install(version)[0]
            _parse(f"vLLM {version}", python, _VLLM, _arguments(rendered, "vllm"))
        python = str(sglang_servers.install() / "bin/python")
        workers = _arguments(rendered, "sglang.launch_server")
        _parse(f"SGLang {sglang_servers.VERSION}", python, _SGLANG, workers)
    except (InstallError, Failed) as error:
        raise click.ClickException(str(error)) from error


def _arguments(rendered: str, program: str) -> list[list[str]]:
    return [
        container["args"]
        for each in yaml.safe_load_all(rendered)
        if each and each["kind"] == "Deployment"
        for container in each["spec"]["template"]["spec"]["containers"]
        if program in container.get("command", ())
    ]


def _parse(engine: str, python: str, script: str, workers: list[list[str]]) -> None:
    if not workers:
        raise Failed(f"the chart's example has no worker for {engine}")
    env = os.environ | _OFFLINE | {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1"}
    stand_ins = _ROOT / "interop/sglang_launcher.py"
    run(python, "-P", "-c", script, json.dumps(workers), stand_ins, env=env)
    click.echo(f"ok  {engine} takes the flags of {len(workers)} workers")
