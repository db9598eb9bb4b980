"""Dynamo's real frontend and our workers, as processes in a network that has only `lo`."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.envs import ensure_env
from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.process import Process

VERSION = "1.6.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROOT = Path(__file__).resolve().parent.parent
_WAIT_SECONDS = 180
_FRONTEND_NEEDS = (
    *("aiohttp", "certifi", "kubernetes>=32.0.1,<33", "pyzmq", "redis<9"),
    *("tqdm", "transformers", "zstandard"),
)
_ENV = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_SYSTEM_HOST": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "DISAGG_INTERNAL_REQUEST_AUTH_KEY": "interop",
}


def install() -> Path:
    """`ai-dynamo` requires a simulator that only NVIDIA's index has, and that this never runs."""
    ours = ["--editable", f"{_ROOT}[cpu,dynamo]", f"ai-dynamo-runtime=={VERSION}", *_FRONTEND_NEEDS]
    return ensure_env(f"dynamo-{VERSION}", ours, ["--no-deps", f"ai-dynamo=={VERSION}"])


@dataclass
class Server:
    name: str
    process: Process
    http: httpx.Client
    port: int
    log: Path

    def stats(self) -> Json:
        found: Json = self.http.post("/engine/stats", json={}).raise_for_status().json()
        return found

    @contextmanager
    def counting(self) -> Iterator[Json]:
        """A dict that, after the block, says by how much each counter has changed."""
        before, change = self.stats(), dict[str, int]()
        yield change
        change.update({k: v - before[k] for k, v in self.stats().items() if isinstance(v, int)})

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if condition():
                    return
            if obituary := self.process.obituary():
                raise Failed(f"{self.name} {obituary}")
            time.sleep(0.1)
        raise Failed(f"{self.name}: not so after {_WAIT_SECONDS} s: {what}")

    def until_serving(self) -> None:
        self.until(lambda: "Serving " in self.log.read_text(), "it serves")

    def until_idle(self) -> None:
        busy = ("requests_active", "handoffs_held", "remote_prefills_active")
        self.until(lambda: not any(map(self.stats().get, busy)), "it is idle")

    def until_answering(self, *models: str) -> None:
        for model in models:
            hello = {"model": model, "prompt": "Hi", "max_tokens": 2}
            self.until(lambda body=hello: self.post(body).is_success, f"it serves {model}")

    def post(self, body: Json) -> httpx.Response:
        return self.http.send(self._request(body))

    @contextmanager
    def streaming(self, body: Json) -> Iterator[Iterator[Json]]:
        """The events of an answer. Leaving the block hangs up."""
        with closing(self.http.send(self._request(body | {"stream": True}), stream=True)) as reply:
            lines = reply.raise_for_status().iter_lines()
            yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))

    def choices(self, body: Json) -> list[tuple[str, list[str]]]:
        """Each choice's text, and every finish reason that it was given."""
        if body.get("stream"):
            with self.streaming(body) as stream:
                events = list(stream)
        else:
            events = [self.post(body).json()]
        found: dict[int, tuple[str, list[str]]] = {}
        for event in events:
            if "choices" not in event:
                raise Failed(f"{self.name} answered {event} to {body}")
            for choice in event["choices"]:
                text, endings = found.get(choice["index"], ("", []))
                said = choice.get("delta") or choice.get("message") or {}
                text += choice.get("text") or said.get("content") or ""
                ending = choice.get("finish_reason")
                found[choice["index"]] = text, [*endings, ending] if ending else endings
        return [found[index] for index in sorted(found)]

    def _request(self, body: Json) -> httpx.Request:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.build_request("POST", path, json={"model": MODEL, "temperature": 0} | body)

    @property
    def id(self) -> int:
        """A worker's, by which the frontend knows it."""
        return int(self.log.read_text().partition("with the id ")[2].split()[0])

    def stop(self, number: int = signal.SIGINT) -> str:
        """How it ended."""
        self.process.signal(number)
        self.until(self.process.obituary, "it has ended")
        return self.process.obituary() or ""


class Deployment(ExitStack):
    """Servers that find each other through one folder. Leaving the block kills them."""

    def __init__(self, env: Path, folder: Path, ports: Iterator[int]) -> None:
        super().__init__()
        folder.mkdir()
        self._python, self._folder, self._ports = str(env / "bin/python"), folder, ports
        self._env = _ENV | {"DYN_FILE_KV": str(folder / "discovery")}

    def frontend(self, name: str, *flags: str) -> Server:
        port = next(self._ports)
        command = [self._python, "-m", "dynamo.frontend", "--http-host", "127.0.0.1"]
        return self._start(name, port, [*command, "--http-port", str(port), *flags], {})

    def worker(self, name: str, *flags: str, discovery: str = "file", **args: object) -> Server:
        port, file = next(self._ports), self._folder / f"{name}.yaml"
        file.write_text(json.dumps(args))
        command = [self._python, "-m", "disagg_server", "dynamo-worker", "--engine", "cpu", *flags]
        command += ["--extra-engine-args", str(file)]
        env = {"DYN_SYSTEM_PORT": str(port), "DYN_DISCOVERY_BACKEND": discovery}
        return self._start(name, port, command, env)

    def plain(self, name: str, *flags: str) -> Server:
        """`serve`, from this environment, with no Dynamo in it."""
        port = next(self._ports)
        command = [sys.executable, "-m", "disagg_server", "serve", "--engine", "cpu", *flags]
        return self._start(name, port, [*command, "--host", "127.0.0.1", "--port", str(port)], {})

    def _start(self, name: str, port: int, command: list[str], env: dict[str, str]) -> Server:
        log = self._folder / f"{name}.log"
        process = Process(command, None, log, self._env | env)
        self.callback(process.kill)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
        return Server(name, process, self.enter_context(http), port, log)
