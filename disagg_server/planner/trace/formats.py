"""The trace formats: what each calls its columns, and which units its numbers have."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

TIME, PROMPT, OUTPUT, BLOCKS = "timestamp", "input_length", "output_length", "hash_ids"


class Format(NamedTuple):
    """A published layout of request traces, as JSONL or as CSV."""

    name: str
    marker: str  # the column that tells it from the formats after it
    columns: Mapping[str, str]  # its name for each of the columns that we read
    time_unit: str | None  # of timestamps that are plain numbers. None if it has only dates
    tokens_per_block: int = 512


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
FORMATS = (Format("Bailian", "parent_chat_id", _OUR_NAMES, "s", 16), MOONCAKE, AZURE, VTC)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_COLUMNS = {_plain(name): ours for each in FORMATS[:-1] for ours, name in each.columns.items()}
# VTC's names are common words, which a file of another format may have as further columns.
_VTC_COLUMNS = _COLUMNS | {_plain(name): ours for ours, name in VTC.columns.items()}


def columns_of(names: Iterable[str]) -> list[str | None]:
    """Our name for each of a file's columns, or None for one that we do not read."""
    plain = list(map(_plain, names))
    known = _COLUMNS if PROMPT in map(_COLUMNS.get, plain) else _VTC_COLUMNS
    return list(map(known.get, plain))


def format_of(names: Iterable[str]) -> Format:
    """The format of a file with these columns, which include the prompt's length."""
    plain = set(map(_plain, names))
    return next(each for each in FORMATS if _plain(each.marker) in plain)
