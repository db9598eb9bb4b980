"""The answers to the parts of a fanned-out request, as the one that a single server would give."""

from typing import Any

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, Fields, encode, value
from disagg_server.common.core.reply import prompt_counts, split_reply, usage_of
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Dialect
from disagg_server.proxy.pipeline.downstream import Recipient, Source
from disagg_server.proxy.pipeline.fan_out import samples_per_prompt

_MAX_HELD_BYTES = 1 << 20


class Merge:
    """Gives each part a `Sink`, and sends the client their choices under one id and usage."""

    def __init__(self, request: Request, dialect: Dialect, client: Recipient, parts: int) -> None:
        self.client = client
        client.record.is_fanned_out = True
        self._request = request
        self._dialect = dialect
        self._samples = samples_per_prompt(request)
        self._choices_per_part = request.n // self._samples
        # A part's whole reply, or the usage chunk of its stream.
        self._results: list[Fields | None] = [None] * parts
        # By part, the chunk with no choices that has the engine's extension. One is sent for all.
        self._extension_chunks: dict[int, Fields] = {}
        self._identity: Fields | None = None
        # A single server checks every prompt before its 200. So events are held until each prompt
        # has had one, and a refusal of the last still keeps its status.
        self._unproven = set(range(parts // self._samples))
        self._held = bytearray()

    def sink(self, part: int) -> "_PartSink":
        return _PartSink(self, part)

    def add_result(self, part: int, result: Fields | None) -> None:
        self._results[part] = result

    def usage_of(self, part: int) -> Fields | None:
        return usage_of(self._results[part] or {})

    def add_events(self, part: int, events: bytes) -> None:
        for _, data in sse.event_data(events):
            if data:
                try:
                    chunk = split_reply(data)
                except BAD_JSON:
                    raise ApiError(502, "A worker sent an event that is not JSON.") from None
                self._place(part, chunk)
                if not chunk.get("choices") and self._extension(chunk):
                    self._extension_chunks[part] = chunk
                else:
                    self._held += sse.event(encode(chunk))
        self._unproven.discard(part // self._samples)
        client = self.client
        if self._held and (
            not self._unproven or client.streaming or len(self._held) > _MAX_HELD_BYTES
        ):
            client.record.delivered = True
            client.write(bytes(self._held))
            self._held.clear()

    def finish(self) -> None:
        results = [(part, found) for part, found in enumerate(self._results) if found is not None]
        merged = None
        if results:
            choices = [
                choice
                for part, result in results
                for choice in self._place(part, result).get("choices", ())
            ]
            merged = results[0][1] | {"choices": choices}
            if usage := self._usage():
                merged["usage"] = usage
        if not self._request.stream:
            self.client.reply((merged or {}) | self._merged_extension(dict(results)))
            return
        if chunks := self._extension_chunks:
            self._held += sse.event(encode(chunks[min(chunks)] | self._merged_extension(chunks)))
        self.client.end(bytes(self._held), merged)

    def _extension(self, reply: Fields) -> Fields:
        name = self._dialect.extension_field
        found = value(reply, name) if name else None
        return found if isinstance(found, dict) else {}

    def _merged_extension(self, replies: dict[int, Fields]) -> Fields:
        """The extension field for all the parts, or nothing if none of them has one."""
        name = self._dialect.extension_field
        parts = [self._extension(replies.get(part, {})) for part in range(len(self._results))]
        if name is None or not any(parts):
            return {}
        return {name: self._dialect.merge_extensions(self._request, parts)}

    def _place(self, part: int, reply: Fields) -> Fields:
        """Give a part's reply or chunk the shared id, and its choices their indexes."""
        if self._identity is None:
            self._identity = {name: reply[name] for name in ("id", "created") if name in reply}
        reply.update(self._identity)
        first = part * self._choices_per_part
        for choice in reply.get("choices", ()):
            own = value(choice, "index") if self._choices_per_part > 1 else 0
            choice["index"] = first + (own or 0)
        return reply

    def _usage(self) -> Fields:
        """Each prompt counts once, and every sample's tokens count."""
        total: Fields = {}
        usages = [usage_of(result or {}) or {} for result in self._results]
        for start in range(0, len(usages), self._samples):
            samples = usages[start : start + self._samples]
            # A sample that found its sibling's KV in the cache is no hit of the client's.
            coldest = min(samples, key=_cached_tokens)
            for usage in samples:
                for name, count in usage.items():
                    if usage is coldest or not name.startswith("prompt_"):
                        total[name] = _add(total.get(name), count)
        if total:
            counts = (total.get("prompt_tokens"), total.get("completion_tokens"))
            total["total_tokens"] = sum(count for count in counts if isinstance(count, int))
        return total


class _PartSink:
    def __init__(self, merge: Merge, part: int) -> None:
        self._merge = merge
        self._part = part

    def reply(self, reply: Fields) -> None:
        self._merge.add_result(self._part, reply)

    def write(self, events: bytes) -> None:
        self._merge.add_events(self._part, events)

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        self.write(events)
        self._merge.add_result(self._part, usage_chunk)

    def follow(self, source: Source) -> None:
        self._merge.client.follow(source)

    def unfollow(self, source: Source) -> None:
        self._merge.client.unfollow(source)


def _cached_tokens(usage: Fields) -> int:
    return prompt_counts({"usage": usage})[1] or 0


def _add(total: Any, count: Any) -> Any:
    if isinstance(total, dict) and isinstance(count, dict):
        return total | {name: _add(total.get(name), item) for name, item in count.items()}
    if isinstance(total, int) and isinstance(count, int):
        return total + count
    return count if total is None else total
