"""`scripts/interop vllm-connectors`: real vLLM with Mooncake, a shared store, and no connector."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import httpx

from benchmarks.envs import ensure_env
from benchmarks.outcome import Json
from interop import matrix
from interop.comparison import RESUMABLE, Comparison, kind_option, streams
from interop.namespace import isolated, require
from interop.servers import Server, require_ibverbs, wait_for
from interop.vllm_check import REFUSED, UNPROVEN
from interop.vllm_servers import MODEL, VERSIONS, VllmLauncher

_BLOCK_TOKENS = 32
_FREE_SECONDS = 10
_RECEIVED = ("vllm:prompt_tokens_by_source_total", 'source="external_kv_transfer"')


@click.command("vllm-connectors")
@kind_option
@click.option(
    "--only", type=click.Choice(["mooncake", "shared_store", "aggregated"]), help="Only this one."
)
def vllm_connectors(kinds: tuple[str, ...], only: str | None) -> None:
    """Compare one plain vLLM server with the proxy over other connectors than NIXL, or none."""
    require(ip="iproute2")
    if only in (None, "mooncake"):
        require_ibverbs()
    logs = Path(tempfile.mkdtemp(prefix="interop-vllm-"))
    click.echo(f"vLLM {VERSIONS[0]}, {MODEL}; logs in {logs}")
    mooncake = ["--no-deps", "mooncake-transfer-engine-non-cuda==0.3.13.post1"]
    [library] = ensure_env("mooncake", mooncake).glob("lib/*/site-packages")
    with httpx.Client(timeout=300, trust_env=False) as http:
        launcher = VllmLauncher(http, logs, VERSIONS[0])
        with isolated(), launcher:  # Mooncake listens on every address
            check = ConnectorCheck(launcher, kinds)
            steps: dict[str, Callable[[], None]] = {
                "mooncake": lambda: check.mooncake(library),
                "shared_store": check.shared_store,
                "aggregated": check.aggregated,
            }
            for name in [only] if only else steps:
                click.echo(f"\n== {name} ==")
                steps[name]()
    check.comparison.finish()


class ConnectorCheck:
    """Starts the servers of each set-up in turn, and compares its answers with a plain server's."""

    def __init__(self, launcher: VllmLauncher, kinds: Sequence[str]) -> None:
        self._launcher = launcher
        self._kinds = kinds
        self._store = launcher.logs / "store"
        self._plain = plain = launcher.vllm("plain")
        self.comparison = Comparison(plain.http, plain.url, refused=REFUSED, unproven=UNPROVEN)

    def mooncake(self, library: Path) -> None:
        port = self._launcher.port()
        environ = {"PYTHONPATH": str(library), "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port)}
        prefill, decode = self._pair("MooncakeConnector", {"mooncake_protocol": "tcp"}, environ)
        context = {"urls": [{"url": prefill.url, "bootstrap_port": port}]}
        self._compare("mooncake", context, [prefill, decode], kv_connector="mooncake")

    def shared_store(self) -> None:
        """vLLM's own connector of this kind, which keeps whole blocks in files."""
        store = {"shared_storage_path": str(self._store)}
        prefill, decode = self._pair("ExampleConnector", store, {})
        context = {"urls": [prefill.url]}
        self._compare("store", context, [prefill, decode], kv_connector="shared_store")

    def aggregated(self) -> None:
        self._compare("aggregated", {"num_instances": 0}, [self._launcher.vllm("aggregated")])

    def _empty_store(self) -> None:
        """ExampleConnector ignores `cache_salt`, so a request would find an earlier one's KV."""
        shutil.rmtree(self._store, ignore_errors=True)

    def _pair(self, connector: str, settings: Json, environ: dict[str, str]) -> list[Server]:
        transfer = {"kv_connector": connector, "kv_connector_extra_config": settings}
        return [
            self._launcher.vllm(f"{connector}-{role}", transfer | {"kv_role": role}, **environ)
            for role in ("kv_producer", "kv_consumer")
        ]

    def _compare(self, name: str, context: Json, servers: list[Server], **settings: str) -> None:
        """The last of `servers` decodes. All are stopped afterwards."""
        launcher, comparison, decode = self._launcher, self.comparison, servers[-1]
        for server in (*servers, self._plain):
            server.wait_until_ready()
        cutter = launcher.cutter(decode)
        proxy = launcher.proxy(f"{name}-proxy", context, {"urls": [cutter.url]}, proxy=settings)

        def request(kind: str, body: Json) -> str:
            self._empty_store()
            before = decode.metric(*_RECEIVED)
            if (got := comparison.answer(proxy.url, kind, body)) is None:
                return "FAILED"
            if got.error is not None:
                return f"same {got.status}"
            received = decode.metric(*_RECEIVED) - before
            if kind == "long prompt" and len(servers) > 1:
                problem = f"{matrix.name(kind, body)}: decode received {received:g} tokens"
                comparison.expect(received >= 2 * _BLOCK_TOKENS, problem)
            return f"same, {received:g} tokens transferred"

        comparison.table(self._kinds, MODEL, request)
        for kind in RESUMABLE:
            self._empty_store()
            comparison.cut_streams(proxy, cutter, streams([kind], MODEL), split=len(servers) > 1)
        freed = wait_for(lambda: not _held(servers), _FREE_SECONDS)
        comparison.expect(freed, f"{name}: {_held(servers):.1%} of the KV cache is held")
        click.echo(f"KV held afterwards: {_held(servers):.1%}")
        for server in (proxy, *servers):
            server.process.kill()


def _held(servers: Sequence[Server]) -> float:
    return sum(server.metric("vllm:kv_cache_usage_perc") for server in servers)
