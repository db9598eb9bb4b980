"""The trace formats: what each calls its columns, and which units its numbers have."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

TIME, PROMPT, OUTPUT, BLOCKS = "timestamp", "input_length", "output_length", "hash_ids"
# Further columns, which link the turns of a conversation.
SESSION, DELAY, ELAPSED = "session_id", "delay", "elapsed_time"
CHAT, PARENT = "chat_id", "parent_chat_id"


class Format(NamedTuple):
    """A published layout of request traces, as JSONL or as CSV."""

    name: str
    marker: str  # the column that tells it from the formats after it
    columns: Mapping[str, str]  # its name for each of the columns that we read
    time_unit: str | None  # of timestamps that are plain numbers. None if it has only dates
    tokens_per_block: int = 512
    logs_failures: bool = False  # as requests with no prompt


_OUR_NAMES = {name: name for name in (TIME, PROMPT, OUTPUT, BLOCKS)}
MOONCAKE = Format("Mooncake", PROMPT, _OUR_NAMES, "ms")
AZURE = Format(
    "Azure",
    "ContextTokens",
    {TIME: "TIMESTAMP", PROMPT: "ContextTokens", OUTPUT: "GeneratedTokens"},
    None,
)
VTC = Format(
    "VTC", "input_tokens", {TIME: "seconds", PROMPT: "input_tokens", OUTPUT: "output_tokens"}, "s"
)
BURSTGPT = Format(
    "BurstGPT",
    "Request tokens",
    {TIME: "Timestamp", PROMPT: "Request tokens", OUTPUT: "Response tokens"},
    "s",
    logs_failures=True,
)
VIDUR = Format(
    "Vidur",
    "num_prefill_tokens",
    {TIME: "arrived_at", PROMPT: "num_prefill_tokens", OUTPUT: "num_decode_tokens"},
    "s",
)
_FIRST_CHOICES = (Format("Bailian", PARENT, _OUR_NAMES, "s", 16), MOONCAKE, AZURE)
# Their names are common words, which a file of another format may have as further columns.
_LAST_CHOICES = (VTC, BURSTGPT, VIDUR)
FORMATS = _FIRST_CHOICES + _LAST_CHOICES


@lru_cache(1024)
def plain(name: str) -> str:
    """A column's name, whatever its case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _by_plain_name(*formats: Format) -> dict[str, str]:
    return {plain(name): ours for each in formats for ours, name in each.columns.items()}


_CHOICES = [
    _by_plain_name(*_FIRST_CHOICES),
    *(_by_plain_name(*_FIRST_CHOICES, each) for each in _LAST_CHOICES),
]


def columns_of(names: Iterable[str]) -> list[str | None]:
    """Our name for each of a file's columns, or None for one that we do not read."""
    spelled = list(map(plain, names))
    readings = [list(map(known.get, spelled)) for known in _CHOICES]
    whole = (each for each in readings if PROMPT in each)
    return next(whole, None) or min(readings, key=lambda each: each.count(None))


def format_of(names: Iterable[str]) -> Format:
    """The format of a file with these columns, which include the prompt's length."""
    spelled = set(map(plain, names))
    return next(each for each in FORMATS if plain(each.marker) in spelled)
