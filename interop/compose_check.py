"""`scripts/interop compose`: docker-compose.yml, as far as it can be checked with no engine."""

import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click
import httpx
import yaml

from benchmarks.envs import ENVS, InstallError, ensure_conda_env, run_python
from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.process import Process
from interop.containers import Network
from interop.deploy_programs import VALKEY_VERSION, ensure_valkey
from interop.namespace import confirm, require, run, run_isolated
from interop.rollout import counts_replicas, restart_in_turn, streaming, until

VERSION = "5.5.1"

_ROOT = Path(__file__).resolve().parent.parent
_DOCKERFILE = _ROOT / "Dockerfile"
_PROXIES = ("proxy-1", "proxy-2")
_FETCH = """
import sys
from huggingface_hub import constants
from disagg_server.worker.engines.cpu.download import fetch_model
fetch_model(sys.argv[1])
print(constants.HF_HOME)
"""


@click.command()
def compose() -> None:
    """Validate docker-compose.yml, and run its services as plain processes."""
    require(haproxy="haproxy", ip="iproute2", nsenter="util-linux")
    folder = Path(tempfile.mkdtemp(prefix="interop-compose-"))
    click.echo(f"Docker Compose {VERSION}, Valkey {VALKEY_VERSION}; logs in {folder}")
    try:
        env = ensure_conda_env(f"docker-compose-{VERSION}", f"docker-compose={VERSION}")
        os.environ["PATH"] += f":{ensure_valkey()}"
        services = _validate(env / "bin/docker-compose", folder)
        _require_visible(services)
        image = _install(folder)
        # Now, because there is no way out of the namespace.
        models = run_python(image, "-P", "-c", _FETCH, services["context"]["command"][1])
    except (InstallError, Failed) as error:
        raise click.ClickException(str(error)) from error
    run_isolated(partial(_check, services, image, Path(models.strip()), folder))


def _validate(program: Path, folder: Path) -> Json:
    """The services of the default profile."""
    key, home = secrets.token_hex(32), {"HOME": str(folder)}
    command = [str(program), "--file", str(_ROOT / "docker-compose.yml"), "--env-file", os.devnull]

    def config(*flags: str) -> Json:
        text = run(*command, *flags, "config", "--format=json", env=home | {"HANDOFF_KEY": key})
        found: Json = json.loads(text)
        return found

    cpu, gpu = config(), config("--profile=trtllm")
    for name, found, workers in (
        ("default", cpu, {"context", "generation"}),
        ("trtllm", gpu, {"trtllm-context", "trtllm-generation"}),
    ):
        confirm(
            set(found["services"]) == {"balancer", "store", *_PROXIES, *workers},
            f"the {name} profile is valid, and has only its own workers",
            list(found["services"]),
        )
    files = [yaml.safe_load(each["content"]) for each in gpu["configs"].values()]
    confirm(
        [each["internal_request_auth_key"] for each in files] == [key, key],
        "TensorRT-LLM's workers get the hand-off key",
    )
    refusal = ""
    try:
        run(*command, "config", env=home)
    except Failed as error:
        refusal = str(error)
    confirm("HANDOFF_KEY" in refusal, "without HANDOFF_KEY, Compose asks for it", refusal)
    services: Json = cpu["services"]
    return services


def _require_visible(services: Json) -> None:
    """The install that stands in for the image must not lie under a service's tmpfs."""
    for name, service in services.items():
        for path in service.get("tmpfs", ()):
            if ENVS.is_relative_to(path):
                raise Failed(f"{name}'s tmpfs would hide {ENVS}: use a checkout outside {path}")


def _install(folder: Path) -> Path:
    """The Dockerfile's build stage: only the files that it copies, and only its extras."""
    text, source, env = _DOCKERFILE.read_text(), folder / "source", ENVS / "compose-image"
    let_in = re.findall(r"^!(.+)", (_ROOT / ".dockerignore").read_text(), re.MULTILINE)
    source.mkdir()
    for names in re.findall(r"^COPY (?!--from)(.+) \S+$", text, re.MULTILINE):
        for name in set(names.split()).intersection(let_in):
            copy = shutil.copytree if (_ROOT / name).is_dir() else shutil.copy
            copy(_ROOT / name, source / name)
    [extras] = re.findall(r"^ARG EXTRAS=(.+)", text, re.MULTILINE)
    run(sys.executable, "-m", "venv", "--clear", env)
    run_python(env, "-m", "pip", "install", f"{source}[{extras}]")
    size = sum(path.lstat().st_size for path in env.rglob("*"))
    click.echo(f"ok  the Dockerfile's files and extras install, in {size / 1e6:.0f} MB")
    return env


async def _check(services: Json, image: Path, models: Path, folder: Path) -> None:
    text = _DOCKERFILE.read_text()
    [entrypoint] = map(json.loads, re.findall(r"^ENTRYPOINT (.+)", text, re.MULTILINE))
    image_env = dict(re.findall(r"^ENV (\w+)=(.+)", text, re.MULTILINE))
    image_env["PATH"] = f"{image}/bin:{os.environ['PATH']}"
    with ExitStack() as stack:
        network, processes = Network(folder, stack), dict[str, Process]()

        def start(name: str) -> None:
            service = services[name]
            if "build" in service:
                service = service | {"command": entrypoint + service["command"]}
            given = service.get("environment", {})
            env = image_env | {key: value for key, value in given.items() if value is not None}
            processes[name] = network.start(name, service, env, models)

        def passes_check(name: str) -> bool:
            if obituary := processes[name].obituary():
                raise Failed(f"{name} {obituary}")
            with suppress(Failed):
                run(
                    *network.inside(name, *services[name]["healthcheck"]["test"][1:]), env=image_env
                )
                return True
            return False

        async def restart(name: str) -> None:
            processes[name].signal(signal.SIGTERM)
            await until(processes[name].obituary, f"{name} to exit")
            start(name)

        # The worst order: none finds the names that it needs.
        for name in ("balancer", *_PROXIES):
            start(name)
        await until(lambda: _status(network.addresses[_PROXIES[0]], "/live") == 200, "a proxy")
        confirm(not passes_check(_PROXIES[0]), "a proxy with no workers fails its health check")
        for name in ("store", "context", "generation"):
            start(name)
        for name in ("context", "generation", *_PROXIES):
            await until(partial(passes_check, name), f"the health check of {name}")
        await until(lambda: _status(network.addresses["balancer"], "/health") == 200, "HAProxy")
        click.echo("ok  every service starts, on a read-only root, and passes its health check")

        def share_state() -> bool:
            return all(
                counts_replicas(f"http://{network.addresses[each]}:8000", 2) for each in _PROXIES
            )

        await until(share_state, "the proxies to count each other")
        click.echo("ok  the proxies find the store, and count each other")

        [port] = services["balancer"]["ports"]
        url = f"http://{network.addresses['balancer']}:{port['target']}"
        answer = await asyncio.to_thread(_ask, url, "What is the capital of France?")
        confirm("Paris" in answer, f"the model answers through HAProxy: {answer!r}")
        stats = await asyncio.to_thread(_get, network.addresses["generation"], "/stats")
        confirm(stats.json()["prompt_tokens_received"], "its KV cache came from the other worker")

        async with streaming(url, lanes=2, tokens=4) as clients:
            await restart_in_turn(clients, _PROXIES, restart, 128)
            await restart("store")
            await until(share_state, "the proxies to find the new store")
        confirm(
            not clients.failures(),
            "the proxies and the store restart at new addresses; "
            f"none of {len(clients.answers)} streams fails",
            clients.failures()[:3],
        )


def _get(address: str, path: str) -> httpx.Response:
    return httpx.get(f"http://{address}:8000{path}", trust_env=False)


def _status(address: str, path: str) -> int | None:
    try:
        return _get(address, path).status_code
    except httpx.TransportError:
        return None


def _ask(url: str, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 16}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=90)
    if not response.is_success:
        raise Failed(f"a chat was answered {response.status_code}: {response.text}")
    return str(response.json()["choices"][0]["message"]["content"])
