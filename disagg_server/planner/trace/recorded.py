"""The proxy's own recording, which may be spread over the files of many processes."""

import heapq
import re
from collections import Counter
from collections.abc import Hashable, Sequence

import msgspec

from disagg_server.common.core.recording import FORMAT, HASHED_TOKENS, VERSION, RecordedRequest
from disagg_server.planner.trace.blocks import BlockIds
from disagg_server.planner.trace.files import File
from disagg_server.planner.trace.model import Trace, TraceError, TraceRequest
from disagg_server.planner.trace.values import MAX_TOKENS

_names_format = re.compile(rf'"format"\s*:\s*"{FORMAT}"').search


class _Version(msgspec.Struct):
    version: int


def is_recording(file: File) -> bool:
    return bool(_names_format(file.text, 0, 1 << 16))


def read_recording(files: Sequence[File]) -> Trace:
    notes = [f"The trace is read as the proxy's recording, in blocks of {HASHED_TOKENS} tokens."]
    lines = sorted(
        (line for file in files for line in _lines(file, notes)), key=lambda each: each.timestamp
    )
    if not lines:
        raise TraceError("has no requests.")
    blocks = _Blocks()
    requests: list[TraceRequest] = []
    for number, (line, follows) in enumerate(zip(lines, _links(lines), strict=True)):
        conversation, think_time = number, 0.0
        if follows is not None:
            last = lines[follows]
            conversation = requests[follows].conversation or 0
            think_time = line.timestamp - (last.timestamp + last.seconds)
        requests.append(
            TraceRequest(
                line.timestamp - lines[0].timestamp,
                max(line.input_length, 1),
                max(line.output_length, 1),
                blocks.of(line, conversation),
                line.model,
                tenant=line.tenant,
                conversation=conversation,
                follows=follows,
                think_time=think_time,
            )
        )
    return Trace(tuple(requests), HASHED_TOKENS, tuple(notes))


def _lines(file: File, notes: list[str]) -> list[RecordedRequest]:
    lines = []
    for number, text in enumerate(file.text.split("\n"), 1):
        if not (text := text.strip().lstrip("\ufeff")):
            continue
        try:
            if (
                version := msgspec.json.decode(text, type=_Version, strict=False).version
            ) > VERSION:
                raise file.error(f"line {number}: has version {version}. Use a newer release.")
            lines.append(line := msgspec.json.decode(text, type=RecordedRequest, strict=False))
        except msgspec.DecodeError as error:
            # The proxy may still be writing, or its disk may have been full.
            if text.startswith("{") and not text.endswith("}"):
                notes.append(f"Warning: {file.error(f'line {number} is cut short, and left out.')}")
                continue
            raise file.error(f"line {number}: is not a recorded request. {error}.") from None
        if max(line.input_length, line.output_length) > MAX_TOKENS:
            raise file.error(f"line {number}: has over {MAX_TOKENS:,} tokens.")
    return lines


def _links(lines: Sequence[RecordedRequest]) -> list[int | None]:
    """A turn follows the latest that has ended: of its conversation id, or else that it extends.

    A prompt that ends inside a prefix that others sent before, such as a system prompt, is
    extended by strangers too, so nothing follows it.
    """
    follows: list[int | None] = []
    running: list[tuple[float, int, Hashable]] = []  # a heap, by when they end
    ended: dict[Hashable, int] = {}  # by conversation id, or by the prompt's last hash
    seen: set[int] = set()
    # Some clients send a new id with each request.
    uses = Counter(line.conversation for line in lines)
    for number, line in enumerate(lines):
        while running and running[0][0] <= line.timestamp:
            _, earlier, key = heapq.heappop(running)
            ended[key] = earlier
        hashes, key = line.hash_ids, None
        if line.conversation is not None and uses[line.conversation] > 1:
            key = line.tenant, line.conversation
            follows.append(ended.get(key))
        else:
            keys = ((each, line.tenant) for each in reversed(hashes))
            found = next((each for each in keys if each in ended), None)
            if found and lines[ended[found]].input_length >= line.input_length:
                found = None
            follows.append(ended.pop(found) if found else None)
            if hashes and (hashes[-1] not in seen or (found and found[0] == hashes[-1])):
                key = hashes[-1], line.tenant
        seen.update(hashes)
        if key is not None:
            heapq.heappush(running, (line.timestamp + line.seconds, number, key))
    return follows


class _Blocks:
    """Turns hashes, which for text are a number of bytes apart, into blocks of equal tokens."""

    def __init__(self) -> None:
        self._ids = BlockIds()
        self._ends: dict[int, float] = {}  # the token at which each hash was first seen to end

    def of(self, line: RecordedRequest, conversation: int) -> tuple[int, ...]:
        names: list[Hashable] = []
        count, end = line.input_length // HASHED_TOKENS, 0.0
        for place, each in enumerate(line.hash_ids):
            share = max(line.hashed_tokens - end, 0) / (len(line.hash_ids) - place)
            end = self._ends.setdefault(each, end + share)
            names += [each] * (min(int(end) // HASHED_TOKENS, count) - len(names))
        # What was not hashed is taken to be its conversation's own, and only to grow.
        names += [("rest", conversation)] * (count - len(names))
        return self._ids.of(names)
