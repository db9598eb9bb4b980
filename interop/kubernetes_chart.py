"""The Helm chart on a real API server: installed with every option, and run on `sim` workers."""

import json
import secrets
from functools import partial
from pathlib import Path

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.outcome import Json
from interop.kubernetes_cluster import NAMESPACE, Cluster, passes, url_of
from interop.namespace import confirm, run
from interop.rollout import counts_replicas, streaming, until

_DEPLOY = Path(__file__).resolve().parent.parent / "deploy"
_CHART = str(_DEPLOY / "helm/disagg-server")
_EVERY_OPTION = f"--values={_DEPLOY}/helm/examples/every-option.yaml"
_CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}
_RELEASE = "live"
_ROLES = ("context", "generation")


async def check_chart(cluster: Cluster, folder: Path) -> None:
    cluster.helm("lint", "--strict", _CHART)
    cluster.helm("lint", "--strict", _CHART, _EVERY_OPTION)
    click.echo("ok  helm lint passes, with the defaults and with every option")
    await _install_every_option(cluster, folder)
    await _roll_out(cluster, folder)


async def _install_every_option(cluster: Cluster, folder: Path) -> None:
    for kind, api_version in _CUSTOM_KINDS.items():
        cluster.add(_schemaless_crd(kind, *api_version.split("/")))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    there = "--namespace=every-option"
    cluster.kubectl("create", "namespace", "every-option")
    rendered = folder / "every-option.yaml"
    rendered.write_text(cluster.helm("template", "all", _CHART, _EVERY_OPTION, there))
    strictly = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    objects = cluster.kubectl("create", "-f", str(rendered), there, *strictly).splitlines()
    click.echo(
        f"ok  with every option, {len(objects)} objects pass strict validation with no warning. "
        "The custom resources' own fields are not checked"
    )
    cluster.helm("install", "all", _CHART, _EVERY_OPTION, there)
    wanted = sum(each["spec"]["replicas"] for each in cluster.get("deploy", there)["items"])
    await until(lambda: len(cluster.get("pods", there)["items"]) == wanted, f"{wanted} pods")
    click.echo(f"ok  helm installs them, and all {wanted} pods are admitted")


def _schemaless_crd(kind: str, group: str, version: str) -> Json:
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


async def _roll_out(cluster: Cluster, folder: Path) -> None:
    """A second pool replaces the first, under load and Pod Security's `restricted`."""
    cluster.kubectl("apply", "-f", str(_DEPLOY / "kubernetes/namespace.yaml"))
    entries = ("handoff-key", "valkey-password", "admin-key")
    keys = [f"--from-literal={entry}={secrets.token_hex(32)}" for entry in entries]
    cluster.kubectl("create", "secret", "generic", _RELEASE, *keys)

    def upgrade(pools: Json) -> None:
        address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        # All pods share one network here, so none may listen on every address. Without local
        # prefills, every request needs a hand-off, and so the Secret's key.
        config = {"hostname": "${POD_IP}", "proxy": {"local_prefill": None}}
        values = {
            "secret": {"entries": ["admin-key"]},
            "proxy": {"config": config, "env": [address]},
            "valkey": {"enabled": True},
            "workers": {"engine": "sim", "model": "m", "config": {"max_batch_size": 64}},
            "pools": pools,
        }
        (folder / "values.json").write_text(json.dumps(values))
        flags = "--install", f"--namespace={NAMESPACE}", f"--values={folder}/values.json"
        cluster.helm("upgrade", _RELEASE, _CHART, *flags)

    async def start(name: str) -> Json:
        pod = await cluster.schedule(f"{_RELEASE}-{name}")
        cluster.start(pod)
        return pod

    async def start_pool(suffix: str) -> None:
        for pod in [await start(role + suffix) for role in _ROLES]:
            await until(partial(passes, pod, "readinessProbe"), f"{pod['metadata']['name']}")
            cluster.set_ready(pod, True)

    upgrade({})
    valkey = await start("valkey")
    hosts = f"127.0.0.1 localhost\n{valkey['status']['podIP']} {_RELEASE}-valkey\n"
    (folder / "hosts").write_text(hosts)  # for the cluster's DNS
    run("mount", "--bind", folder / "hosts", "/etc/hosts")
    proxies = [await start("proxy"), await start("proxy")]
    await start_pool("")
    for proxy in proxies:
        await until(partial(passes, proxy, "readinessProbe"), "a proxy")
        await until(partial(counts_replicas, url_of(proxy), 2), "the proxies to count each other")
    click.echo("ok  two proxies are ready, and count each other through Valkey")

    url = url_of(proxies[0])
    async with streaming(url, lanes=4, tokens=16) as clients:
        await until(lambda: _answered(url, "default"), "an answer from the first pool")
        upgrade({"default": {}, "next": {"revision": "v2"}})
        await start_pool("-next")
        await until(lambda: _answered(url, "v2"), "an answer from the second pool")
        upgrade({"next": {"revision": "v2"}})
        await until(lambda: _revisions(url) == {"v2"}, "the first pool to leave")
        before = _answered(url, "v2")
        await until(lambda: _answered(url, "v2") > before + 8, "the second pool to serve alone")
    confirm(
        not clients.failures(),
        f"a new revision's pool replaces the first; none of {len(clients.answers)} streams fails",
        clients.failures()[:3],
    )
    confirm(all("Traceback" not in cluster.log_of(each) for each in proxies), "no traceback")
    for process in cluster.processes.values():
        process.kill()


def _answered(url: str, revision: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    labels = {"model": "m", "revision": revision, "outcome": "ok"}
    return sum(each.value for one in families for each in one.samples if each.labels == labels)


def _revisions(url: str) -> set[str]:
    model = httpx.get(f"{url}/cluster_info", trust_env=False).json()["models"]["m"]
    return {name for name, pool in model["revisions"].items() if any(map(pool.get, _ROLES))}
