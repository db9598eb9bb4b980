"""A scripted Kubernetes API server on loopback: EndpointSlices, listed and watched over TLS."""

import asyncio
import json
import re
import socket
import ssl

import trustme
from aiohttp import web

LABEL = "kubernetes.io/service-name"
PATH = "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"


def pod(uid, address, **conditions):
    reference = {"targetRef": {"kind": "Pod", "uid": uid}} if uid else {}
    return {"addresses": [address], "conditions": conditions, **reference}


def status(code, message):
    return {"kind": "Status", "status": "Failure", "code": code, "message": message}


class KubeApi:
    def __init__(self, folder):
        self.token = "first-token"
        self.verbs = {"list", "watch"}
        self.namespace = "serving"
        self.calls = []  # (verb, resourceVersion)
        self.mute = False  # takes a call, and says nothing
        self.revisions = {}  # the label of each pod, by its uid. None forbids listing pods
        self._folder = folder
        self._slices = {}
        self._history = []
        self._version = self._oldest = 1
        self._watches = set()
        # Bound but not listening, so that the port stays ours while the server is down.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(self._tls)
        (folder / "token").write_text(self.token)
        (folder / "namespace").write_text(self.namespace)

    def kubeconfig(self):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "ca.crt"}
        context = {"cluster": "test", "user": "proxy"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "proxy", "user": {"tokenFile": "token"}}],
            "contexts": [
                {"name": "main", "context": context | {"namespace": "serving"}},
                {"name": "bare", "context": context},
            ],
            "current-context": "main",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        return str(self._folder / "kubeconfig")

    async def start(self):
        app = web.Application()
        app.router.add_get(PATH, self._serve)
        app.router.add_get("/api/v1/namespaces/{namespace}/pods", self._list_pods)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls).start()

    async def stop(self):
        for site in self._runner.sites:
            await site.stop()
        for connection in self._runner.server.connections:
            if connection.transport is not None:
                connection.transport.abort()
        await self._runner.cleanup()

    async def close(self):
        await self.stop()
        self._reserved.close()

    @property
    def watched(self):
        return bool(self._watches)

    def put(self, name, service, *endpoints, family="IPv4", ports=(("http", 8001),)):
        kind = "MODIFIED" if name in self._slices else "ADDED"
        self._slices[name] = {
            "metadata": {"name": name, "labels": {LABEL: service}},
            "addressType": family,
            # The real one writes null for an empty list.
            "endpoints": list(endpoints) or None,
            "ports": [{"name": name, "port": port} for name, port in ports] or None,
        }
        self._change(kind, self._slices[name])

    def delete(self, name):
        self._change("DELETED", self._slices.pop(name))

    def bookmark(self):
        self._version += 100
        metadata = {"resourceVersion": str(self._version)}
        self.send({"type": "BOOKMARK", "object": {"metadata": metadata}})
        return str(self._version)

    def forget_history(self):
        self._history, self._oldest = [], self._version

    def end_watches(self):
        self.send(None)
        self._watches.clear()

    def send(self, event):
        for queue in self._watches:
            queue.put_nowait(event)

    def _change(self, kind, found):
        self._version += 1
        found["metadata"] = found["metadata"] | {"resourceVersion": str(self._version)}
        self._history.append((self._version, {"type": kind, "object": dict(found)}))
        self.send(self._history[-1][1])

    async def _serve(self, request):
        query = request.query
        verb = "watch" if query.get("watch", "").lower() == "true" else "list"
        self.calls.append((verb, query.get("resourceVersion")))
        if self.mute:
            await asyncio.Future()
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return web.json_response(status(401, "Unauthorized"), status=401)
        if verb not in self.verbs or request.match_info["namespace"] != self.namespace:
            return web.json_response(status(403, f"User cannot {verb} resource"), status=403)
        services = re.fullmatch(rf"{LABEL} in \((.*)\)", query["labelSelector"])[1].split(",")
        if verb == "watch":
            return await self._watch(request, int(query["resourceVersion"]))
        items = [
            one for one in self._slices.values() if one["metadata"]["labels"][LABEL] in services
        ]
        metadata = {"resourceVersion": str(self._version)}
        return web.json_response({"metadata": metadata, "items": items})

    async def _list_pods(self, request):
        if self.revisions is None:
            return web.json_response(status(403, "User cannot list resource pods"), status=403)
        label = request.query["labelSelector"]
        pods = [
            {"metadata": {"resourceVersion": "1", "uid": uid, "labels": {label: revision}}}
            for uid, revision in self.revisions.items()
        ]
        return web.json_response({"items": pods})

    async def _watch(self, request, since):
        queue = asyncio.Queue()
        if since < self._oldest:
            queue.put_nowait({"type": "ERROR", "object": status(410, "too old resource version")})
            queue.put_nowait(None)
        for version, event in self._history:
            if version > since:
                queue.put_nowait(event)
        self._watches.add(queue)
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            while (event := await queue.get()) is not None:
                line = json.dumps(event).encode() + b"\n"
                await response.write(line[:20])  # an event need not come in one piece
                await asyncio.sleep(0.001)
                await response.write(line[20:])
        finally:
            self._watches.discard(queue)
        return response
