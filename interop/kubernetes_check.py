"""`scripts/interop kubernetes`: the chart and the manifests, against a real API server."""

import asyncio
import os
import secrets
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import httpx

from benchmarks.envs import InstallError, ensure_conda_env
from benchmarks.failures import Failed
from benchmarks.outcome import Json
from interop.deploy_programs import HELM_VERSION, VALKEY_VERSION, ensure_helm, ensure_valkey
from interop.kubernetes_chart import check_chart
from interop.kubernetes_cluster import NAMESPACE, Cluster, passes, url_of
from interop.namespace import confirm, require, run_isolated
from interop.rollout import Clients, streaming, until

VERSION = "1.34.3"

_MANIFESTS = Path(__file__).resolve().parent.parent / "deploy/kubernetes"
_OUTAGE_SECONDS = 5


@click.command()
@click.option("--only", type=click.Choice(["chart", "kustomize"]), help="Only this one.")
def kubernetes(only: str | None) -> None:
    """Install the Helm chart and deploy/kubernetes, and check that the proxies follow the pods."""
    require(etcd="etcd-server", ip="iproute2", openssl="openssl")
    if find_spec("kubernetes_asyncio") is None:
        raise click.ClickException("the proxy needs its extra: run `scripts/setup kubernetes`.")
    packages = f"kubernetes-server={VERSION}", f"kubernetes-client={VERSION}"
    try:
        env = ensure_conda_env(f"kubernetes-{VERSION}", *packages)
        os.environ["PATH"] = f"{ensure_helm()}:{ensure_valkey()}:{os.environ['PATH']}"
    except InstallError as error:
        raise click.ClickException(str(error)) from error
    folder = Path(tempfile.mkdtemp(prefix="interop-kubernetes-"))
    click.echo(
        f"Kubernetes {VERSION}, Helm {HELM_VERSION}, Valkey {VALKEY_VERSION}; logs in {folder}"
    )
    run_isolated(partial(_check, env / "bin", folder, only))


async def _check(programs: Path, folder: Path, only: str | None) -> None:
    with ExitStack() as stack:
        cluster = Cluster(programs, folder, stack)
        await cluster.create()
        if only != "kustomize":
            await check_chart(cluster, folder)
        if only != "chart":
            await _check_kustomize(cluster)


async def _check_kustomize(cluster: Cluster) -> None:
    _apply(cluster)
    key = f"--from-literal=handoff-key={secrets.token_hex(32)}"
    cluster.kubectl("create", "secret", "generic", "disagg", key)
    _check_rights(cluster)

    fleet = _Fleet(cluster, await cluster.schedule("disagg-proxy"))
    cluster.start(fleet.proxy)
    await until(lambda: passes(fleet.proxy, "startupProbe"), "the proxy")
    confirm(
        passes(fleet.proxy, "livenessProbe") and not passes(fleet.proxy, "readinessProbe"),
        "with no workers, the proxy is live and not ready",
    )
    await fleet.add("context")
    await fleet.add("generation")
    await fleet.followed("the first pod of each role joins")
    confirm(passes(fleet.proxy, "readinessProbe"), "the proxy is ready")

    async with streaming(url_of(fleet.proxy), lanes=4, tokens=32) as clients:
        await _pods_change(cluster, fleet, clients)
        await _control_plane_restarts(cluster, fleet, clients)
        await _role_is_taken_away(cluster, fleet)
    failures = clients.failures()
    confirm(not failures, f"none of {len(clients.answers)} streams failed", failures[:3])
    confirm("Traceback" not in cluster.log_of(fleet.proxy), "the proxy logged no traceback")


def _apply(cluster: Cluster) -> None:
    cluster.kubectl("apply", "-k", str(_MANIFESTS), "--validate=strict", "--warnings-as-errors")
    click.echo("ok  the manifests apply, with strict validation and no warning")


def _check_rights(cluster: Cluster) -> None:
    def rights(account: str, namespace: str) -> set[str]:
        who = f"--as=system:serviceaccount:{NAMESPACE}:{account}"
        table = cluster.kubectl("auth", "can-i", "--list", who, f"--namespace={namespace}")
        return {" ".join(line.split()) for line in table.splitlines()}

    own = rights("disagg-proxy", NAMESPACE) - rights("default", NAMESPACE)
    elsewhere = rights("disagg-proxy", "default") - rights("default", "default")
    confirm(
        own == {"endpointslices.discovery.k8s.io [] [] [list watch]", "pods [] [] [list]"}
        and not elsewhere,
        "the proxy may follow its namespace's EndpointSlices and list its pods, and no more",
        own | elsewhere,
    )


class _Fleet:
    """The pods that the proxy should be using."""

    def __init__(self, cluster: Cluster, proxy: Json) -> None:
        self.proxy = proxy
        self.pods: dict[str, list[Json]] = {"context": [], "generation": []}
        self._cluster = cluster

    async def add(self, role: str) -> None:
        replicas = f"--replicas={len(self.pods[role]) + 1}"
        self._cluster.kubectl("scale", f"deployment/disagg-{role}", replicas)
        pod = await self._cluster.schedule(f"disagg-{role}")
        self._cluster.start(pod, "--engine=sim")
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            await until(partial(passes, pod, probe), f"the {probe} of a {role} pod")
        self._cluster.set_ready(pod, True)
        self.pods[role].append(pod)

    def info(self) -> Json:
        found: Json = httpx.get(f"{url_of(self.proxy)}/cluster_info", trust_env=False).json()
        return found

    def is_followed(self) -> bool:
        info = self.info()
        return not info["joining"] and all(
            sorted(f"http://{each}" for each in info["server_lists"][role])
            == sorted(map(url_of, pods))
            for role, pods in self.pods.items()
        )

    async def followed(self, what: str) -> None:
        await until(self.is_followed, f"the proxy to see that {what}")
        click.echo(f"ok  {what}")

    async def logs(self, text: str, times: int = 1) -> None:
        await until(lambda: self._cluster.log_of(self.proxy).count(text) >= times, repr(text))


async def _pods_change(cluster: Cluster, fleet: _Fleet, clients: Clients) -> None:
    generation = fleet.pods["generation"]
    # Begun while there is one pod, so it is known to be on that one. It lasts half a minute.
    long_stream = asyncio.create_task(clients.stream(3000))
    await fleet.add("generation")
    await fleet.add("generation")
    label = "--selector=kubernetes.io/service-name=disagg-generation"
    await fleet.followed("pods that are added join")
    slices = cluster.get("endpointslices", label)["items"]
    confirm(len(slices) > 1, "they are in several slices")

    old = generation.pop(0)
    name = old["metadata"]["name"]
    cluster.kubectl("delete", "pod", name, "--wait=false")
    await fleet.followed("a terminating pod leaves")

    def active() -> int:
        return int(httpx.get(f"{url_of(old)}/stats", trust_env=False).json()["requests_active"])

    await until(lambda: active() == 1, "the terminating pod to have only its long stream")
    confirm(not long_stream.done() and (await long_stream).whole, "it finishes its stream")
    cluster.processes[name].signal(signal.SIGTERM)
    cluster.kubectl("delete", "pod", name, "--force")
    await fleet.add("generation")
    await fleet.followed("its replacement joins")

    unready = generation.pop()
    cluster.set_ready(unready, False)
    await fleet.followed("a pod that is not ready leaves")
    generation.append(unready)
    cluster.set_ready(unready, True)
    await fleet.followed("it returns when it is ready")


async def _control_plane_restarts(cluster: Cluster, fleet: _Fleet, clients: Clients) -> None:
    cluster.kill_control_plane()
    await fleet.logs("Kubernetes cannot be watched")
    before = len(clients.answers)
    await asyncio.sleep(_OUTAGE_SECONDS)
    confirm(
        fleet.is_followed() and len(clients.answers) > before,
        "with the API server killed, the workers stay and serve",
    )
    await cluster.start_control_plane()
    await fleet.add("context")
    await fleet.followed("after its restart, a new pod joins")


async def _role_is_taken_away(cluster: Cluster, fleet: _Fleet) -> None:
    cluster.kubectl("delete", "rolebinding", "disagg-proxy")
    # A watch is authorised only when it begins.
    cluster.kill_control_plane()
    seen = cluster.log_of(fleet.proxy).count("rbac.yaml")
    await cluster.start_control_plane()
    await fleet.logs("rbac.yaml", seen + 1)
    await fleet.add("context")
    await asyncio.sleep(1)
    if fleet.is_followed():
        raise Failed("the proxy saw a new pod without its RoleBinding")
    click.echo("ok  without its RoleBinding, the proxy sees no change and logs the fix")
    cluster.kubectl("apply", "-f", str(_MANIFESTS / "rbac.yaml"))
    await fleet.followed("with it back, the proxy catches up")
