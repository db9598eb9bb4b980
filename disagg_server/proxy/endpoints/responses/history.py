"""What is stored of a response, and how a later request's references to it are resolved.

A response has these entries, each of them JSON in the API's own format: the response, each output
item, and its whole conversation. So a turn needs one read, and outlives the turns before it.
"""

import re

from msgspec import Raw, Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode, split_array
from disagg_server.common.core.long_lists import decode_list, encode_list
from disagg_server.proxy.endpoints.reading import decoder
from disagg_server.proxy.endpoints.responses.items import Item
from disagg_server.proxy.endpoints.responses.store import MAX_CALL_BYTES, ResponseStore

# Keys carry the format's version, since a shared store outlives an upgrade.
_RESPONSE, _CONVERSATION, _ITEM = "v1:response:", "v1:conversation:", "v1:item:"
_MAX_QUOTED = 100
_is_empty = re.compile(rb"\[\s*+\]").match


class _OutputItem(Struct):
    id: str


class _Response(Struct):
    output: list[_OutputItem]


_decode_response = decoder(_Response)


class History:
    """One owner's stored responses. `store` is None if storing is switched off."""

    def __init__(self, store: ResponseStore | None, owner: str) -> None:
        self._store = store
        self._owner = owner

    async def resolve(self, previous_id: str | None, input: Raw, items: list[Item]) -> bytes:
        """The whole input as a JSON list: the earlier turns, then `input` without references."""
        places = [index for index, item in enumerate(items) if item.is_reference]
        keys = [_ITEM + (items[index].id or "") for index in places]
        if previous_id is not None:
            keys.append(_CONVERSATION + previous_id)
        found = await self._get(keys)
        earlier = b"[]" if previous_id is None else found.pop()
        if earlier is None:
            advice = "Send the whole history as `input`."
            missing = self._missing("response", previous_id, advice)
            raise ApiError(
                400, missing, param="previous_response_id", code="previous_response_not_found"
            )
        own = await decode_list(input, split_array)
        for index, item in zip(places, found, strict=True):
            if item is None:
                advice = "Set `store: false`, with which clients send the item itself."
                missing = self._missing("item", items[index].id, advice)
                raise ApiError(400, missing, param=f"input[{index}]", code="item_not_found")
            own[index] = Raw(item)
        return _concatenate(earlier, await encode_list(own))

    async def save(self, id: str, response: bytes, input: Raw, output: list[Fields]) -> None:
        """`input` is the whole of it, as `resolve` gives it."""
        assert self._store is not None
        entries = {_ITEM + item["id"]: encode(item) for item in output}
        entries[_RESPONSE + id] = response
        entries[_CONVERSATION + id] = _concatenate(input, encode(output))
        if sum(map(len, entries.values())) <= MAX_CALL_BYTES:
            await self._store.put(self._owner, entries)

    async def response(self, id: str) -> bytes:
        """Raises a 404."""
        [response] = await self._get([_RESPONSE + id])
        if response is None:
            raise ApiError(404, self._missing("response", id), code="response_not_found")
        return response

    async def delete(self, id: str) -> None:
        """Raises a 404."""
        keys = [_RESPONSE + id, _CONVERSATION + id]
        try:
            output = _decode_response(await self.response(id)).output
            keys += [_ITEM + item.id for item in output]
        finally:  # the conversation may have outlived the response
            if self._store is not None:
                await self._store.delete(self._owner, keys)

    async def _get(self, keys: list[str]) -> list[bytes | None]:
        if self._store is None:
            return [None] * len(keys)
        return await self._store.get(self._owner, keys)

    def _missing(self, kind: str, id: str | None, advice: str = "") -> str:
        why = (
            "this server stores none"
            if self._store is None
            else "it has expired, was never stored, or belongs to another API key"
        )
        return f"The {kind} `{(id or '')[:_MAX_QUOTED]}` was not found: {why}. {advice}".rstrip()


def _concatenate(first: bytes | Raw, second: bytes) -> bytes:
    """Join two JSON lists without parsing them."""
    if _is_empty(first):
        return second
    if _is_empty(second):
        return bytes(first)
    return b"".join((memoryview(first)[:-1], b",", memoryview(second)[1:]))
