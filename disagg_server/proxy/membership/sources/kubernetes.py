"""Workers from Kubernetes: the ready endpoints of a Service for each role.

One list and one watch cover both Services, so every report is of one moment. The client library
signs in and connects. Its models and its `Watch` are not used: they are slow over a thousand
endpoints, and some releases refuse the slice of a Service that has no pods.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from disagg_server.common.backoff import Backoff
from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import install_line
from disagg_server.common.core.labels import NO_LABELS, Labels
from disagg_server.common.registry.members import Member, Report
from disagg_server.proxy.membership.sources.endpoint_slices import (
    SERVICE_LABEL,
    Metadata,
    Slice,
    read_members,
)

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from kubernetes_asyncio.client import Configuration

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_WATCH_SECONDS = 60  # the server then ends a watch, so a longer one has a dead connection
_ANSWER_SECONDS = 15.0
_FIRST_PAUSE_SECONDS, _PAUSE_SECONDS = 0.2, 5.0


class _List(msgspec.Struct):
    metadata: Metadata
    items: list[Slice] | None = None


class _Pod(msgspec.Struct):
    metadata: Metadata


class _Pods(msgspec.Struct):
    items: list[_Pod] | None = None


class _Event(msgspec.Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _Refused(Exception):
    def __init__(self, code: int, status: bytes | msgspec.Raw) -> None:
        try:
            found = msgspec.json.decode(status, type=_Status)
        except msgspec.DecodeError:  # from something in front of the API server
            found = _Status()
        self.code = code or found.code
        super().__init__(f"it answered {self.code} {found.message[:400]}".rstrip())


class KubernetesSource:
    """Discovers workers by watching the EndpointSlices of the two roles' Services."""

    replaces_static = True

    def __init__(self, settings: KubernetesSettings) -> None:
        """Import the client now, which would stall a running proxy. Raises `StartupError`."""
        try:
            import_module("kubernetes_asyncio")
        except ImportError as error:
            raise StartupError(
                f"proxy.kubernetes needs kubernetes-asyncio. Run {install_line('kubernetes')}."
            ) from error
        self._settings = settings
        self._namespace = ""
        self._slices: dict[str, Slice] = {}
        self._version = ""  # the resourceVersion to watch from; empty when a list is due
        self._reported: frozenset[Member] | None = None
        self._labels: dict[str, Labels] = {}  # by pod uid, read once for each pod
        self._may_list_pods = True
        self._outage: str | None = None
        self._warnings: set[str] = set()

    async def watch(self, report: Report) -> None:
        _, self._namespace = await self._sign_in()
        backoff = Backoff(_FIRST_PAUSE_SECONDS)
        while True:
            began = monotonic()
            try:
                if not self._version:
                    await self._list(report)
                await self._follow(report)
            except Exception as error:  # the library's, aiohttp's, or a credential plugin's
                # List again: our version is wrong if the cluster was restored from a backup.
                self._version = ""
                self._note(error)
            if monotonic() - began > _PAUSE_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay(_PAUSE_SECONDS))

    async def _list(self, report: Report) -> None:
        async with self._get_slices(_ANSWER_SECONDS) as response:
            found = msgspec.json.decode(await response.read(), type=_List)
        self._slices = {one.metadata.name: one for one in found.items or ()}
        self._version = found.metadata.resource_version
        self._may_list_pods = True  # the Role may have been corrected
        await self._publish(report)

    async def _follow(self, report: Report) -> None:
        async with self._get_slices(
            _WATCH_SECONDS + _ANSWER_SECONDS,
            watch=True,
            allow_watch_bookmarks=True,
            resource_version=self._version,
            timeout_seconds=_WATCH_SECONDS,
        ) as response:
            if self._outage is not None:
                log.info("Kubernetes is being watched again")
                self._outage = None
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._apply(msgspec.json.decode(line, type=_Event))
                    await self._publish(report)

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise _Refused(0, event.object)
        changed = msgspec.json.decode(event.object, type=Slice)
        if event.type == "DELETED":
            self._slices.pop(changed.metadata.name, None)
        elif event.type != "BOOKMARK":
            self._slices[changed.metadata.name] = changed
        self._version = changed.metadata.resource_version

    async def _publish(self, report: Report) -> None:
        members, warnings = read_members(self._slices.values(), self._settings)
        for warning in sorted(warnings - self._warnings):
            log.warning("In the namespace %s, %s", self._namespace, warning)
        self._warnings = warnings
        uids = {member.id for member in members if member.id}
        if uids - self._labels.keys():  # a pod gets no traffic until its revision is known
            found = await self._pod_labels()
            self._labels = {uid: self._labels.get(uid) or found.get(uid, NO_LABELS) for uid in uids}
        members = frozenset(m._replace(labels=self._labels.get(m.id, NO_LABELS)) for m in members)
        if members != self._reported:
            self._reported = members
            report(members)

    async def _pod_labels(self) -> dict[str, Labels]:
        """By uid, for the pods that have a revision. EndpointSlices lack the pods' labels."""
        from kubernetes_asyncio.client import CoreV1Api

        label = self._settings.revision_label
        if not self._may_list_pods:
            return {}
        try:
            async with self._get(
                lambda client: CoreV1Api(client).list_namespaced_pod,
                _ANSWER_SECONDS,
                label_selector=label,
            ) as response:
                pods = msgspec.json.decode(await response.read(), type=_Pods).items or ()
        except _Refused as error:
            if error.code not in (403, 404):
                raise
            if not self._labels:
                log.warning(
                    "Pods cannot be listed in the namespace %s, so their label %s is ignored: %s. "
                    "To use revisions, allow it as deploy/kubernetes/rbac.yaml does.",
                    self._namespace,
                    label,
                    error,
                )
            self._may_list_pods = False
            return {}
        named = ((pod.metadata.uid, (pod.metadata.labels or {}).get(label)) for pod in pods)
        return {uid: Labels(revision) for uid, revision in named if revision}

    def _note(self, error: Exception) -> None:
        code = error.code if isinstance(error, _Refused) else None
        if code == 410:  # routine: the server no longer has the changes since our version
            return
        cause = "no answer in time" if isinstance(error, TimeoutError) else str(error)
        cause = (cause or type(error).__name__).rstrip(".")
        if code == 401:
            cause += ". The proxy's credentials are wrong, or have expired"
        elif code == 403:
            cause += (
                ". Bind the proxy's service account to a Role in the namespace "
                f"{self._namespace} with the verbs list and watch on endpointslices in the API "
                "group discovery.k8s.io, as deploy/kubernetes/rbac.yaml does"
            )
        if cause != self._outage:
            self._outage = cause
            log.warning("Kubernetes cannot be watched, so the workers stay as they are: %s.", cause)

    def _get_slices(
        self, limit: float, **query: Any
    ) -> AbstractAsyncContextManager["ClientResponse"]:
        from kubernetes_asyncio.client import DiscoveryV1Api

        services = sorted({self._settings.context_service, self._settings.generation_service})
        return self._get(
            lambda client: DiscoveryV1Api(client).list_namespaced_endpoint_slice,
            limit,
            label_selector=f"{SERVICE_LABEL} in ({','.join(services)})",
            **query,
        )

    @asynccontextmanager
    async def _get(
        self, method_of: Callable[[Any], Any], limit: float, **query: Any
    ) -> AsyncIterator["ClientResponse"]:
        """`method_of` gives the listing method of an `ApiClient`."""
        from kubernetes_asyncio.client import ApiClient

        # Sign in for each call, because tokens and certificates are rotated.
        configuration, _ = await self._sign_in()
        async with ApiClient(configuration) as client, asyncio.timeout(limit):
            async with asyncio.timeout(_ANSWER_SECONDS):
                response = await method_of(client)(self._namespace, _preload_content=False, **query)
            async with response:
                if response.status != 200:
                    raise _Refused(response.status, await response.read())
                yield response

    async def _sign_in(self) -> tuple["Configuration", str]:
        """The credentials as they are now, and the namespace. Raises `StartupError`."""
        from kubernetes_asyncio import client, config

        settings, configuration = self._settings, client.Configuration()
        if settings.kubeconfig is None and not os.environ.get("KUBERNETES_SERVICE_HOST"):
            raise StartupError(
                "proxy.kubernetes: this is not a pod, since KUBERNETES_SERVICE_HOST is not set. "
                "Outside a cluster, set proxy.kubernetes.kubeconfig."
            )
        try:
            if settings.kubeconfig is None:
                config.incluster_config.InClusterConfigLoader(
                    str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")
                ).load_and_set(configuration)
                return configuration, settings.namespace or _own_namespace()
            async with asyncio.timeout(_ANSWER_SECONDS):
                loader = await config.load_kube_config(
                    str(settings.kubeconfig),
                    settings.kubeconfig_context,
                    configuration,
                    persist_config=False,
                )
            if not hasattr(loader, "host"):  # the library would fall back on localhost
                raise ValueError("its cluster has no server")
            context = (loader.current_context or {})["context"]
            return configuration, settings.namespace or context.get("namespace") or "default"
        except Exception as error:  # a malformed file raises nearly anything
            # After `/{` the library quotes a whole entry of the file, which may hold a token.
            cause = " ".join(str(error).partition("/{")[0].split()) or type(error).__name__
            if settings.kubeconfig is None:
                raise StartupError(
                    f"cannot use the service account in {SERVICE_ACCOUNT}: {cause.rstrip('.')}. "
                    "Set automountServiceAccountToken to true in the pod."
                ) from None
            raise StartupError(
                f"cannot use the kubeconfig {settings.kubeconfig}: {cause}"
            ) from None


def _own_namespace() -> str:
    return (SERVICE_ACCOUNT / "namespace").read_text().strip()
