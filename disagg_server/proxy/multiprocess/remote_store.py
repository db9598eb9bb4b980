"""The response store of a serving process of several: the supervisor holds the entries."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from disagg_server.proxy.multiprocess.link import Link
from disagg_server.proxy.multiprocess.messages import StoreCall

# So that the largest calls, or their answers, cannot fill the link until it seems to have hung.
_MAX_CALLS = 4


class RemoteStore:
    """A `ResponseStore` that calls the supervisor's."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._slots = asyncio.Semaphore(_MAX_CALLS)

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        await self._call(StoreCall("put", owner, entries))

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(await self._call(StoreCall("get", owner, keys)))

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        await self._call(StoreCall("delete", owner, keys))

    async def _call(self, call: StoreCall) -> Any:
        """A call keeps its slot until it is answered, even if its client has left."""
        await self._slots.acquire()
        answer = asyncio.ensure_future(self._link.call(call))
        answer.add_done_callback(lambda _: self._slots.release())
        return await asyncio.shield(answer)
