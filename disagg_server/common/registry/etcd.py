"""The few calls of etcd's v3 API that membership needs, made through its JSON gateway."""

# No client library fits: aetcd has no TLS, etcd3gw blocks and cannot log in, and etcd3 blocks and
# is no longer kept up.

from base64 import b64encode
from collections.abc import AsyncGenerator, Sequence
from typing import Generic, TypeVar

import httpx
import msgspec
from msgspec import Struct

from disagg_server.common.config.registries import EtcdAccess
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.common.registry.client import (
    TIMEOUT_SECONDS,
    RegistryError,
    cause_of,
    registry_client,
    registry_tls,
)

T = TypeVar("T")


class Header(Struct):
    """The header of an etcd response, with the revision and term that it reflects."""

    cluster_id: str = ""
    revision: int = 0
    raft_term: int = 0


class KeyValue(Struct):
    """A key, its value, and the revision that last changed it."""

    key: bytes
    value: bytes = b""
    mod_revision: int = 0

    @property
    def name(self) -> str:
        return self.key.decode(errors="backslashreplace")


class Range(Struct):
    """The response to a listing of keys."""

    header: Header
    kvs: list[KeyValue] = []


class Event(Struct):
    """One PUT or DELETE that a watch reports."""

    kv: KeyValue
    type: str = "PUT"


class Changes(Struct):
    """One message of a watch: a batch of events, or the watch's cancellation."""

    header: Header = msgspec.field(default_factory=Header)
    events: list[Event] = []
    canceled: bool = False
    cancel_reason: str = "its revision was compacted"


class _Lease(Struct, rename="upper"):
    id: str
    ttl: int = 0


class _Token(Struct):
    token: str


class _Done(Struct):
    header: Header


class _Failure(Struct):
    message: str = ""


class _Streamed(Struct, Generic[T]):
    result: T | None = None
    error: _Failure | None = None

    def unwrap(self) -> T:
        if self.result is None:
            raise RegistryError(self.error.message if self.error else "an empty message")
        return self.result


class Etcd:
    """An etcd client that fails over between members, and raises `RegistryError` if all fail."""

    def __init__(self, urls: Sequence[str], access: EtcdAccess) -> None:
        self._urls = list(urls)  # the one in use is first
        self._access = access
        self._http = registry_client(registry_tls(access))
        self._token: dict[str, str] = {}

    async def close(self) -> None:
        await self._http.aclose()

    async def get_prefix(self, prefix: str) -> Range:
        return await self._call("kv/range", _span(prefix), Range)

    async def has(self, key: str) -> bool:
        return bool((await self._call("kv/range", {"key": _encode(key)}, Range)).kvs)

    async def put(self, key: str, value: str, lease: str = "0") -> None:
        body = {"key": _encode(key), "value": _encode(value), "lease": lease}
        await self._call("kv/put", body, _Done)

    async def delete(self, key: str) -> None:
        await self._call("kv/deleterange", {"key": _encode(key)}, _Done)

    async def grant(self, ttl: int) -> str:
        return (await self._call("lease/grant", {"TTL": ttl}, _Lease)).id

    async def keep_alive(self, lease: str) -> bool:
        """Renew an etcd lease's TTL. Return False if it has already expired."""
        reply = await self._call("lease/keepalive", {"ID": lease}, _Streamed[_Lease])
        return reply.unwrap().ttl > 0

    async def watch(self, prefix: str, after: int, quiet: float) -> AsyncGenerator[Changes]:
        """Yield changes after revision `after`, until the watch is silent for `quiet` seconds.

        A dead connection is silent too, so the caller should then start a new watch.
        """
        url = self._urls[0]
        body = {"create_request": _span(prefix) | {"start_revision": after + 1}}
        timeout = httpx.Timeout(TIMEOUT_SECONDS, read=quiet)
        try:
            async with self._http.stream(
                "POST", f"{url}/v3/watch", json=body, headers=self._token, timeout=timeout
            ) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise _refusal(response)
                async for line in response.aiter_lines():
                    changes = _decode(line, _Streamed[Changes]).unwrap()
                    if changes.canceled:
                        raise RegistryError(changes.cancel_reason)
                    yield changes
            raise RegistryError("it was closed")
        except httpx.ReadTimeout:
            return
        except (httpx.HTTPError, OSError, RegistryError) as error:
            raise RegistryError(f"the watch on etcd at {url} ended: {cause_of(error)}") from error

    async def _call(self, path: str, body: object, kind: type[T]) -> T:
        failures = []
        for _ in range(len(self._urls)):
            url = self._urls[0]
            try:
                return await self._call_member(url, path, body, kind)
            except (httpx.HTTPError, OSError, RegistryError) as error:
                failures.append(f"etcd at {url}: {cause_of(error)}")
                self._urls.append(self._urls.pop(0))
        raise RegistryError("; ".join(failures))

    async def _call_member(self, url: str, path: str, body: object, kind: type[T]) -> T:
        access = self._access
        if self._token or access.password is None:
            try:
                return await self._post(url, path, body, kind)
            except RegistryError:
                if not self._token:
                    raise
                # Log in again. A token expires, and a restart or a change of roles revokes it,
                # each with a different error.
                self._token = {}
        assert access.password is not None
        login = {"name": access.user, "password": access.password.get_secret_value()}
        granted = await self._post(url, "auth/authenticate", login, _Token)
        self._token = {"authorization": granted.token}
        return await self._post(url, path, body, kind)

    async def _post(self, url: str, path: str, body: object, kind: type[T]) -> T:
        response = await self._http.post(f"{url}/v3/{path}", json=body, headers=self._token)
        if response.status_code != 200:
            raise _refusal(response)
        return _decode(response.content, kind)


def _encode(text: str) -> str:
    return b64encode(text.encode()).decode()


def _span(prefix: str) -> dict[str, object]:
    return {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


def _decode(content: str | bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind, strict=False)  # its integers are text
    except BAD_JSON as error:
        raise RegistryError(f"its answer is not etcd's ({error})") from error


def _refusal(response: httpx.Response) -> RegistryError:
    if response.status_code == 404:
        return RegistryError("it has no /v3 routes: it needs etcd 3.4, with enable-grpc-gateway")
    try:
        said = _decode(response.content, _Failure).message
    except RegistryError:
        said = ""
    return RegistryError(said or f"it answered {response.status_code} {response.text[:200]!r}")
