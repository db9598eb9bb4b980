"""A real control plane, and a stand-in for the scheduler and the kubelet.

A pod is a plain process, with an address of its own on `lo`. Kubernetes' own controllers make the
pods and the EndpointSlices.
"""

import json
import os
import re
import secrets
import sys
from base64 import b64decode
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import httpx

from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.process import Process
from interop.namespace import run
from interop.rollout import until

NAMESPACE = "disagg"
_API_HOST, _API_PORT = "10.0.0.1", "6443"
_ETCD = "http://127.0.0.1:2379"
_NODE = "node"


class Cluster:
    def __init__(self, programs: Path, folder: Path, stack: ExitStack) -> None:
        self._programs = programs
        self._folder = folder
        self._stack = stack
        self._control_plane: list[Process] = []
        self._logs = count(1)
        self._addresses = (f"10.244.0.{n}" for n in count(1))
        self.processes: dict[str, Process] = {}

    async def create(self) -> None:
        folder, token = self._folder, secrets.token_hex(16)
        run("ip", "address", "add", f"{_API_HOST}/32", "dev", "lo")
        run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = f"https://{_API_HOST}:{_API_PORT}"
        cluster = {"server": server, "certificate-authority": "certs/apiserver.crt"}
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        kubeconfig = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": context}],
            "current-context": "it",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        urls = f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"
        self._spawn("etcd", ["etcd", "--data-dir=/run/etcd", *urls])
        await self.start_control_plane()
        self.add({"apiVersion": "v1", "kind": "Node", "metadata": {"name": _NODE}})

    async def start_control_plane(self) -> None:
        api = self._spawn(
            "kube-apiserver",
            [
                str(self._programs / "kube-apiserver"),
                f"--etcd-servers={_ETCD}",
                f"--bind-address={_API_HOST}",
                f"--advertise-address={_API_HOST}",
                "--endpoint-reconciler-type=none",
                f"--secure-port={_API_PORT}",
                "--cert-dir=certs",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=accounts.key",
                "--service-account-signing-key-file=accounts.key",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                "--service-cluster-ip-range=10.96.0.0/24",
            ],
        )

        def is_ready() -> bool:
            if obituary := api.obituary():
                raise Failed(f"kube-apiserver {obituary}")
            with suppress(Failed):
                return bool(api.listeners() and self.kubectl("get", "--raw=/readyz"))
            return False

        await until(is_ready, "kube-apiserver")
        controllers = [
            str(self._programs / "kube-controller-manager"),
            "--kubeconfig=kubeconfig",
            "--controllers=deployment,replicaset,endpointslice,serviceaccount,garbagecollector",
            "--max-endpoints-per-slice=2",  # so that three pods need several
            "--leader-elect=false",
            "--secure-port=0",
        ]
        self._control_plane = [api, self._spawn("kube-controller-manager", controllers)]

    def kill_control_plane(self) -> None:
        for process in self._control_plane:
            process.kill()

    def kubectl(self, *arguments: str) -> str:
        own = f"--kubeconfig={self._folder}/kubeconfig", f"--cache-dir={self._folder}/cache"
        return run(self._programs / "kubectl", *own, *arguments, env={})

    def helm(self, *arguments: str) -> str:
        own = f"--kubeconfig={self._folder}/kubeconfig"
        return run(
            "helm", own, *arguments, env={"HOME": str(self._folder), "PATH": os.environ["PATH"]}
        )

    def get(self, *arguments: str) -> Json:
        found: Json = json.loads(self.kubectl("get", "--output=json", *arguments))
        return found

    def add(self, resource: Json) -> None:
        path = self._folder / "resource.json"
        path.write_text(json.dumps(resource))
        self.kubectl("create", "-f", str(path))

    async def schedule(self, deployment: str) -> Json:
        """One more of its pods, bound to the node and with an address."""
        pending: list[Json] = []

        def look() -> list[Json]:
            label = f"--selector=app.kubernetes.io/name={deployment}"
            pending[:] = self.get("pods", label, "--field-selector=spec.nodeName=")["items"]
            return pending

        await until(look, f"a new pod of {deployment}")
        name, address = pending[0]["metadata"]["name"], next(self._addresses)
        target = {"kind": "Node", "name": _NODE}
        self.add(
            {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": target}
        )
        run("ip", "address", "add", f"{address}/32", "dev", "lo")
        self._set_status(name, phase="Running", podIP=address, podIPs=[{"ip": address}])
        return self.get("pod", name)

    def start(self, pod: Json, *more_arguments: str) -> None:
        """Its container's own arguments, with what its spec gives it from the API server."""
        name, [container] = pod["metadata"]["name"], pod["spec"]["containers"]
        env = {each["name"]: self._value(each["valueFrom"], pod) for each in container["env"]}
        arguments = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], a) for a in container["args"]]
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if "configMap" in volume:
                folder = self._folder / name
                _write(folder, self.get("configmap", volume["configMap"]["name"])["data"])
                arguments = [argument.replace(path, str(folder)) for argument in arguments]
            elif "projected" in volume:  # the service account, under our own /run
                _write(Path("/run") / Path(path).relative_to("/var/run"), self._account(pod))
        env |= {"KUBERNETES_SERVICE_HOST": _API_HOST, "KUBERNETES_SERVICE_PORT": _API_PORT}
        command = container.get("command", [sys.executable, "-m", "disagg_server"])
        self.processes[name] = self._spawn(name, [*command, *arguments, *more_arguments], env)

    def set_ready(self, pod: Json, ready: bool) -> None:
        condition = {"type": "Ready", "status": str(ready)}
        self._set_status(pod["metadata"]["name"], conditions=[condition])

    def log_of(self, pod: Json) -> str:
        [path] = self._folder.glob(f"*-{pod['metadata']['name']}.log")
        return path.read_text()

    def _account(self, pod: Json) -> dict[str, str]:
        bound = "--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"
        token = self.kubectl("create", "token", pod["spec"]["serviceAccountName"], *bound)
        authority = (self._folder / "certs/apiserver.crt").read_text()
        return {"token": token.strip(), "ca.crt": authority, "namespace": NAMESPACE}

    def _value(self, source: Json, pod: Json) -> str:
        if reference := source.get("secretKeyRef"):
            return b64decode(
                self.get("secret", reference["name"])["data"][reference["key"]]
            ).decode()
        section, key = source["fieldRef"]["fieldPath"].split(".")
        return str(pod[section][key])

    def _set_status(self, name: str, **status: object) -> None:
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", patch)

    def _spawn(self, name: str, command: list[str], env: dict[str, str] | None = None) -> Process:
        process = Process(command, None, self._folder / f"{next(self._logs)}-{name}.log", env)
        self._stack.callback(process.kill)
        return process


def url_of(pod: Json) -> str:
    port = pod["spec"]["containers"][0]["ports"][0]
    return f"http://{pod['status']['podIP']}:{port['containerPort']}"


def passes(pod: Json, probe: str) -> bool:
    """Whether the pod answers that HTTP probe of its spec."""
    container = pod["spec"]["containers"][0]
    get = container[probe]["httpGet"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    with suppress(httpx.TransportError):
        url = f"http://{pod['status']['podIP']}:{ports[get['port']]}{get['path']}"
        return httpx.get(url, trust_env=False).is_success
    return False


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
