"""An engine's KV events in TensorRT-LLM's JSON."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence

from msgspec.json import encode
from starlette.responses import Response, StreamingResponse

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheEvent
from disagg_server.worker.engine import Engine, EngineInfo

# Each token is about 55 bytes of JSON, so write the reply in pieces and let the engine run between.
PIECE_BYTES = 2**16
DEFAULT_PRIORITY = 35
TOKEN = b'{"type":"unique_token","token_id":%d,"token_extra_id":0}'
BLOCK = (
    b'{"type":"stored_block","block_hash":%d,"tokens":[%b],'
    b'"cache_salt":%b,"cache_level":0,"priority":%d,"mm_keys":[]}'
)


def kv_cache_events(engine: Engine) -> Response:
    if events := engine.take_events():
        return StreamingResponse(_pieces(events, engine.info), media_type="application/json")
    return Response(b"[]", media_type="application/json")


async def _pieces(events: Sequence[CacheEvent], info: EngineInfo) -> AsyncIterator[bytes]:
    piece = bytearray(b"[")
    for index, event in enumerate(events):
        piece += b'%b{"event_id":%d,"data":' % (b"," if index else b"", event.id)
        for part in _data(event, info.tokens_per_block):
            piece += part
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
                await asyncio.sleep(0)
        piece += b',"window_size":%d}' % info.max_seq_len
    yield bytes(piece + b"]")


def _data(event: CacheEvent, size: int) -> Iterator[bytes]:
    change = event.change
    if isinstance(change, BlocksStored):
        yield b'{"type":"stored","parent_hash":%b,"blocks":[' % encode(change.parent_hash)
        template, salt = b",".join([TOKEN] * size), encode(change.cache_salt)
        for index, block_hash in enumerate(change.hashes):
            tokens = template % tuple(change.tokens[index * size : (index + 1) * size])
            yield (b"," if index else b"") + BLOCK % (block_hash, tokens, salt, DEFAULT_PRIORITY)
        yield b"]}"
    elif isinstance(change, BlocksRemoved):
        yield encode({"type": "removed", "block_hashes": list(change.hashes)})
    else:
        yield encode({"type": "created", "num_blocks_per_cache_level": [change.num_blocks, 0]})
