"""Runs one outside client against a proxy, in an environment that names no other server."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.failures import Failed
from benchmarks.outcome import Json
from interop.agents.envs import node_env, python_env

PYTHON = ("openai-agents", "pydantic-ai/responses", "pydantic-ai/messages", "langchain-anthropic")
NODE = ("openai (JS)", "@anthropic-ai/sdk", "ai/responses", "ai/messages")
KEY = "interop"

_SCRIPTS = Path(__file__).parent / "clients"
_SECONDS = 240
_NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or it sends traces to OpenAI
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}
# llm-comply runs its reasoning tests only for a model whose name it knows.
_COMPLY = {
    "open-responses": ["--model", "gpt-5"],
    "anthropic": ["--model", "claude-opus", "--auth-header", "x-api-key", "--no-bearer"],
}
COMPLY_FORMATS = tuple(_COMPLY)


def tool_loops(client: str, url: str, model: str, *, forced: bool = False) -> list[Json]:
    """The `text` and `calls` of a whole loop, and of a streamed one. Raises `Failed`."""
    if client in PYTHON:
        command = [str(python_env() / "bin/python"), str(_SCRIPTS / "python_clients.py")]
    else:  # Node looks for packages beside the script
        script = shutil.copy(_SCRIPTS / "node_clients.mjs", node_env())
        command = [shutil.which("node") or "node", str(script)]
    done = _run([*command, model, client, *["forced"] * forced], url)
    if done.returncode:
        raise Failed(f"{client}: {done.stderr[-3000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def comply(format: str, url: str) -> Json:
    """llm-comply's report on one API."""
    command = [str(python_env() / "bin/llm-comply"), "--json", "--format", format, *_COMPLY[format]]
    done = _run([*command, "--base-url", f"{url}/v1", "--api-key", KEY], url)
    try:
        return dict(json.loads(done.stdout))
    except ValueError:
        raise Failed(f"llm-comply: {done.stderr[-1500:]}") from None


def _run(command: list[str], url: str) -> subprocess.CompletedProcess[str]:
    ours = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    ours |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    with tempfile.TemporaryDirectory() as home:
        env = {**ours, **_NO_TELEMETRY, "HOME": home, "PYTHONUTF8": "1"}
        try:
            return subprocess.run(
                command, env=env, cwd=home, capture_output=True, text=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Failed(f"no end after {_SECONDS} s: {command[1:]}") from None
