"""Agent conversations as kv-cache-tester publishes them: one JSON file for each."""

import json
import re
from collections.abc import Hashable, Sequence
from typing import Annotated, NamedTuple

import msgspec

from disagg_server.planner.trace.blocks import BlockIds, fits
from disagg_server.planner.trace.files import File
from disagg_server.planner.trace.model import (
    STARTS_SECONDS,
    Trace,
    TraceError,
    TraceRequest,
    in_order,
)
from disagg_server.planner.trace.values import MAX_TOKENS

_LIST_OF_TURNS = re.compile(r'"requests"\s*:\s*\[\s*\{')

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Entry(msgspec.Struct):
    """A turn, or an agent with `requests` of its own: the file's, or a subagent."""

    t: _Seconds | None = None
    prompt: _Tokens | None = msgspec.field(name="in", default=None)
    out: _Tokens | None = None
    hash_ids: list[int] = []
    think_time: _Seconds | None = None
    api_time: _Seconds | None = None
    requests: "list[_Entry] | None" = None
    tool_tokens: _Tokens = 0
    system_tokens: _Tokens = 0
    subagent_type: str | None = None
    duration_ms: _Seconds | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1)] = 64
    hash_id_scope: str = "local"


class _Answer(NamedTuple):
    """A turn that a later one may wait for."""

    ended_at: float
    number: int


def is_conversation(file: File) -> bool:
    """Any .json file of a folder must be one, so that a damaged one is not passed over."""
    if file.name:
        return file.name.lower().endswith(".json")
    return bool(_LIST_OF_TURNS.search(file.text, 0, 1 << 16))


def read_agents(files: Sequence[File], tokens_per_block: int | None) -> Trace:
    reader = _Reader()
    for number, file in enumerate(files):
        try:
            agent = _parsed(file.text)
            size = tokens_per_block or agent.block_size
            reader.add(agent, number, size, STARTS_SECONDS * number / len(files))
        except TraceError as error:
            raise file.error(error) from None
    if not reader.requests:
        raise TraceError("has no requests.")
    note = f"The trace is read as agent conversations, in blocks of {reader.size} tokens."
    if len(files) > 1:
        note += f" Its {len(files):,} conversations start over {STARTS_SECONDS // 60} minutes."
    return Trace(in_order(reader.requests), reader.size, (note,), frozenset(reader.common))


def _parsed(text: str) -> _Entry:
    try:
        agent = msgspec.convert(json.loads(text), _Entry, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError(f"is not an agent conversation. {error}.") from None
    except (ValueError, RecursionError) as error:
        raise TraceError(f"is not valid JSON. {error}.") from None
    if agent.requests is None:
        raise TraceError("is not an agent conversation, for it has no list of requests.")
    return agent


class _Reader:
    """Gathers the turns of one file after another."""

    def __init__(self) -> None:
        self.requests: list[TraceRequest] = []
        self.common: set[int] = set()
        self.size = 0
        self._blocks = BlockIds()
        self._conversation = 0
        self._scope: int | None = None  # of the file's ids
        self._common_names: dict[int, Hashable] = {}  # by the file's ids

    def add(self, agent: _Entry, conversation: int, size: int, start: float) -> None:
        if self.size not in (0, size):
            raise TraceError(f"has blocks of {size} tokens, but the files before have {self.size}.")
        self.size, self._conversation, self._common_names = size, conversation, {}
        self._scope = None if agent.hash_id_scope == "global" else conversation
        self._add_agent(agent, start, None, "requests")

    def _add_agent(
        self, agent: _Entry, start: float, last: _Answer | None, where: str
    ) -> _Answer | None:
        """Its first turn follows `last`. Returns its own last turn."""
        subagents: list[_Answer] = []
        is_first = True
        for place, entry in enumerate(agent.requests or ()):
            here = f"{where}[{place}]"
            if entry.t is None:
                raise TraceError(f"{here} has no t.")
            at = start + entry.t
            if entry.requests is not None:
                if ended := self._add_subagent(entry, at, last, here):
                    subagents.append(ended)
                continue
            if entry.prompt is None or entry.out is None:
                raise TraceError(f"{here} has no {'in' if entry.prompt is None else 'out'}.")
            if not fits(len(entry.hash_ids), entry.prompt, self.size):
                raise TraceError(
                    f"{here} has {len(entry.hash_ids)} hash_ids for {entry.prompt} tokens, "
                    f"which does not fit blocks of {self.size}."
                )
            if not entry.prompt:  # a call that failed
                continue
            think_time = None if is_first else entry.think_time
            if awaited := [each for each in subagents if each.ended_at <= at]:
                # Its recorded think time is mostly the subagents' work, which we replay.
                last, think_time = max(awaited), None
            if last is not None:
                at = max(at, self.requests[last.number].arrival)
                think_time = at - last.ended_at if think_time is None else think_time
            self.requests.append(
                TraceRequest(
                    at,
                    entry.prompt,
                    max(entry.out, 1),
                    self._block_ids(entry.hash_ids, agent if is_first else None),
                    conversation=self._conversation,
                    follows=None if last is None else last.number,
                    think_time=max(think_time or 0.0, 0.0),
                )
            )
            last = _Answer(at + (entry.api_time or 0), len(self.requests) - 1)
            subagents, is_first = [], False
        return None if is_first else last

    def _add_subagent(
        self, agent: _Entry, at: float, last: _Answer | None, where: str
    ) -> _Answer | None:
        # The published files give the time at which a subagent ended.
        began = at - (agent.duration_ms or 0) / 1000
        if last is not None and began >= self.requests[last.number].arrival:
            at = began
        return self._add_agent(agent, at, last, f"{where}.requests")

    def _block_ids(self, ids: Sequence[int], first_of: _Entry | None) -> tuple[int, ...]:
        """An agent's first turn starts with the tools and system prompt of all of its kind."""
        names, count = self._common_names, 0
        if first_of is not None and self._scope is not None:
            count = (first_of.tool_tokens + first_of.system_tokens) // self.size
            for place, each in enumerate(ids[:count]):
                names.setdefault(each, f"{first_of.subagent_type} {place}")
        blocks = self._blocks.of([names.get(each) or (self._scope, each) for each in ids])
        self.common.update(blocks[:count])
        return blocks
