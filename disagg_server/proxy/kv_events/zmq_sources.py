"""Where vLLM and SGLang say that each of their ranks publishes its KV events."""

from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import msgspec

_RankNumber = Annotated[int, msgspec.Meta(ge=0, lt=1024)]


class Source(msgspec.Struct, frozen=True):
    """One rank's publisher, as vLLM's /kv_event_sources describes it."""

    endpoint: str
    enable_kv_cache_events: bool = True
    publisher: str = "zmq"
    replay_endpoint: str | None = None
    buffer_steps: int = 1
    topic: str = ""


class Directory(NamedTuple):
    """An engine's route that lists its publishers, and how to read the reply."""

    path: str
    read: Callable[[bytes], dict[int, Source]]  # by rank


class _SglangEvents(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    publisher: str = "zmq"
    topic: str = ""
    dp_size: _RankNumber = 1


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangEvents | None = None


def _of_vllm(body: bytes) -> dict[int, Source]:
    return {
        rank: source
        for rank, source in msgspec.json.decode(body, type=dict[_RankNumber, Source]).items()
        if source.enable_kv_cache_events and source.publisher == "zmq"
    }


def _of_sglang(body: bytes) -> dict[int, Source]:
    """Each rank's ports are the first rank's plus its number."""
    found = msgspec.json.decode(body, type=_SglangInfo).kv_events
    if found is None or found.publisher != "zmq":
        return {}
    host, replay = found.endpoint_host, found.replay_endpoint_port_base
    return {
        rank: Source(
            f"tcp://{host}:{found.endpoint_port_base + rank}",
            replay_endpoint=f"tcp://{host}:{replay + rank}" if replay else None,
            topic=found.topic,
        )
        for rank in range(found.dp_size)
    }


DIRECTORIES: Mapping[str, Directory] = {
    "vllm": Directory("/kv_event_sources", _of_vllm),
    "sglang": Directory("/server_info", _of_sglang),
}
