"""One rank of a vLLM worker's event publisher, on real ZMQ sockets."""

import asyncio
import time
from collections import deque

import msgspec
import zmq

from tests.support.waiting import TIMEOUT_SECONDS

ANY_PORT = "tcp://127.0.0.1:*"


class Publisher:
    def __init__(self, context, endpoint=ANY_PORT, *, replay=True, connect=False, buffer=10_000):
        # An XPUB is a PUB that can tell when a subscription has arrived.
        self._pub = context.socket(zmq.XPUB)
        self._pub.set_hwm(100_000)
        (self._pub.connect if connect else self._pub.bind)(endpoint)
        self._router = context.socket(zmq.ROUTER)
        self._router.bind(ANY_PORT)
        self.source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self._pub.last_endpoint.decode(),
            "replay_endpoint": self._router.last_endpoint.decode() if replay else None,
            "topic": "kv",
        }
        self.buffer = deque(maxlen=buffer)
        self.next = 0
        self.replays = 0
        self.topic_in_replays = True
        self.spoil = lambda messages: messages  # what becomes of a replay on its way
        self._task = asyncio.create_task(self._serve())

    async def subscribed(self):
        assert await asyncio.wait_for(self._pub.recv(), TIMEOUT_SECONDS) == b"\x01kv"

    async def publish(self, *events, lost=False, payload=None):
        payload = payload or msgspec.msgpack.encode([time.time(), events, 0])
        message = [self.next.to_bytes(8, "big"), payload]
        self.buffer.append(message)
        self.next += 1
        if not lost:
            await self.send(message)
        return message

    async def send(self, message):
        await self._pub.send_multipart([b"kv", *message])

    def close(self):
        self._task.cancel()
        self._pub.close(linger=0)
        self._router.close(linger=0)

    async def _serve(self):
        while True:
            client, _, start = await self._router.recv_multipart()
            wanted = [message for message in self.buffer if message[0] >= start]
            topic = [b"kv"] * self.topic_in_replays
            for message in self.spoil([*wanted, [b"\xff" * 8, b""]]):
                await self._router.send_multipart([client, b"", *topic, *message])
            self.replays += 1


def stored(*labels, parent=None, tokens=None, **extra):
    return {
        "type": "BlockStored",
        "block_hashes": labels,
        "parent_block_hash": parent,
        "token_ids": [1, 2] * len(labels) if tokens is None else tokens,
        "block_size": 2,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        **extra,
    }


def removed(*labels, **extra):
    return {"type": "BlockRemoved", "block_hashes": labels, "medium": "GPU", "group_idx": 0} | extra
