"""Register, edit and inspect a running proxy's workers."""

import json

CLUSTER = {"cluster_uri": "http://localhost:8000", "cluster_name": "c"}
EMPTY = {"context_servers": {}, "generation_servers": {}}
ADMIN = {"admin_key": "root"}


async def register(fleet, worker, id=None, ttl=10):
    """As TensorRT-LLM's workers do."""
    role = int(worker not in fleet.context)
    id = id or f"{('CONTEXT', 'GENERATION')[role]}-127.0.0.1:{worker.port}-1-42-007"
    record = {"worker_id": id, "host": "127.0.0.1", "port": worker.port, "role": role}
    key = f"/trtllm-disagg/c/workers/{id}"
    item = {"key": key, "value": json.dumps(record), "expire_time": -1, "ttl": ttl}
    reply = await fleet.proxy.http.post("/set", json=item | {"overwrite_if_exists": False})
    assert (reply.status_code, reply.json()) == (200, {"result": True})
    return key, record


async def admin(fleet, action=None, worker=None, **fields):
    headers = {"authorization": "Bearer root"}
    if action is None:
        return await fleet.proxy.http.get("/admin/workers", headers=headers)
    body = {"url": f"127.0.0.1:{worker.port}"} if worker else {}
    return await fleet.proxy.http.post(
        f"/admin/workers/{action}", json=body | fields, headers=headers
    )


async def states(fleet, worker):
    listed = (await admin(fleet)).json()["workers"]
    return [(each["role"], each["state"]) for each in listed if each["url"] == worker.url]


def status_of(fleet, worker):
    """Workers that register together are listed in the order of their urls."""
    statuses = fleet.proxy.app.view.membership.workers
    return next((each for each in statuses if each.url == worker.url), None)


def usable(fleet):
    routers = [pool.router for pool in fleet.proxy.app.models.pools.values()]
    pools = [pool for router in routers for pool in (router.context, router.generation)]
    return {address.url for pool in pools for address in pool.addresses}
