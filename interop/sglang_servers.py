"""Real SGLang on this machine's CPU: a prefill, a decode and a plain server."""

from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.envs import InstallError, ensure_env
from interop.servers import Launcher, Server, download, require_ibverbs

VERSION = "1.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
_FLAGS = [
    *("--served-model-name", MODEL, "--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32"),
    *("--attention-backend", "torch_native", "--grammar-backend", "llguidance"),
    *("--max-total-tokens", "4096", "--context-length", "2048"),
    *("--disable-overlap-schedule", "--sleep-on-idle", "--enable-cache-report", "--enable-metrics"),
    # This parser needs no special tokens from the model.
    *("--tool-call-parser", "pythonic"),
]
# Those of SGLang's requirements that a text model on a CPU needs, and Mooncake without CUDA.
_REQUIREMENTS = """
    aiohttp==3.14.5 anthropic==2.25.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 dill==0.4.1
    einops==0.8.2 fastapi==0.169.1 gguf==0.19.0 grpcio==1.86.1 grpcio-health-checking==1.86.0
    grpcio-reflection==1.86.0 interegular==0.3.3 ipython==9.19.1 llguidance==1.9.1 loguru==0.8.0
    meteorjson==3.13.0 mistral-common==1.13.1 mooncake-transfer-engine-non-cuda==0.3.13.post1
    msgspec==0.23.0 numba==0.65.1 numpy==2.3.5 nvidia-ml-py==13.620.70 openai==2.8.0
    openai-harmony==0.0.4 partial-json-parser==0.2.1.1.post7 pillow==12.3.0
    prometheus-client==0.27.0 protobuf==7.37.1 psutil==7.2.2 pybase64==1.5.4 pydantic==2.14.4
    python-dateutil==4.0.0 python-multipart==0.0.37 pyzmq==27.3.0 scipy==1.17.1
    sentencepiece==0.2.1 setproctitle==1.3.8 soundfile==0.13.1 tokenizers==0.23.2
    transformers==5.19.0 triton==3.9.0 uvicorn==0.58.0 uvloop==0.24.0 watchfiles==1.3.0
    xxhash==4.1.0 zstandard==0.26.0
"""


@dataclass
class Engines:
    """The three SGLang servers, ready."""

    prefill: Server
    decode: Server
    plain: Server
    bootstrap_port: int


def install() -> Path:
    require_ibverbs()
    # With their dependencies, these would bring CUDA and its build of torch.
    bare = ["--no-deps", f"sglang=={VERSION}", "xgrammar==0.2.9", "compressed-tensors==0.18.0"]
    installs = ["torch==2.13.0", *_REQUIREMENTS.split()], bare
    return ensure_env(f"sglang-{VERSION}", *(["--no-compile", *each] for each in installs))


def prepare() -> tuple[Path, str]:
    """SGLang's environment, and the model's folder. Call this before leaving the network."""
    try:
        return install(), download(MODEL)
    except InstallError as error:
        raise click.ClickException(str(error)) from error


class SglangServers:
    """Starts SGLang servers. Each call returns at once, so that they load together."""

    def __init__(self, launcher: Launcher, env: Path, model: str) -> None:
        self._launcher = launcher
        script = str(Path(__file__).with_name("sglang_launcher.py"))
        self._command = [str(env / "bin/python"), "-P", script, *_FLAGS, "--model-path", model]

    def plain(self, name: str, *flags: str, **environ: str) -> Server:
        port = self._launcher.port()
        command = [*self._command, "--port", str(port), *flags]
        return self._launcher.start(name, port, command, _ENV | environ)

    def prefill(self, bootstrap_port: int, *flags: str, **environ: str) -> Server:
        bootstrap = ("--disaggregation-bootstrap-port", str(bootstrap_port))
        return self.plain("prefill", *_mode("prefill"), *bootstrap, *flags, **environ)

    def decode(self) -> Server:
        backup = ("--disaggregation-decode-retraction-backup", "cpu_tensor")
        return self.plain("decode", *_mode("decode"), *backup)


def start(launcher: Launcher, env: Path, model: str) -> Engines:
    servers, port = SglangServers(launcher, env, model), launcher.port()
    engines = Engines(servers.prefill(port), servers.decode(), servers.plain("plain"), port)
    for each in (engines.prefill, engines.decode, engines.plain):
        each.wait_until_ready()
    return engines


def _mode(role: str) -> tuple[str, ...]:
    return "--disaggregation-mode", role, "--disaggregation-transfer-backend", "mooncake_tcp"
