"""Writing a YAML scalar, and changing part of one without reflowing the rest."""

import json
import re
from typing import Any, NamedTuple

from disagg_server.planner.manifest.nodes import Node

_PLAIN = re.compile(r"(?:--?)?[A-Za-z_/][\w./=-]*", re.ASCII)
_RESERVED = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
# One match for each character of the value. Escaped white space falls into `blank`.
_CHARACTERS = {
    '"': re.compile(r"(?P<blank>\\[\snrt])|\\x..|\\u....|\\U.{8}|\\.|\S"),
    "'": re.compile(r"''|\S"),
}


class Splice(NamedTuple):
    """A replacement of one range of a text."""

    start: int
    end: int
    text: str = ""

    def on(self, old: str) -> str:
        return old[: self.start] + self.text + old[self.end :]


def difference(old: str, new: str) -> Splice:
    """The shortest splice that turns one into the other."""
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    return Splice(head, len(old) - tail, new[head : len(new) - tail])


def _shared(one: str, other: str) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def inline(value: Any, quote: str = "") -> str:
    """A value on one line. A string is put in `quote` if there is one, and else only at need."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if not quote and _PLAIN.fullmatch(value) and value.lower() not in _RESERVED:
        return value
    if value.isprintable() and (quote == "'" or (not quote and '"' in value)):
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value, ensure_ascii=False)


def in_source(source: str, node: Node, splice: Splice, *, wrap: bool) -> Splice | None:
    """Translate a splice of a string's value into a splice of its YAML source, if possible.

    Folding and indentation change only white space, so the other characters pair up in order.
    With `wrap`, a leading space is written as a line break where that folds into one.
    """
    value: str = node.value
    is_block = node.style in ("|", ">")
    first, last = node.body, node.end
    if is_block:
        first = source.find("\n", first)
    elif node.style:
        first, last = first + 1, last - 1
    pattern = _CHARACTERS.get(node.style, re.compile(r"\S"))
    spans = [found.span() for found in pattern.finditer(source, first, last) if not found.lastgroup]
    indexes = [found.start() for found in re.finditer(r"\S", value)]
    if not spans or len(spans) != len(indexes):
        return None
    ends = {index + 1: span[1] for index, span in zip(indexes, spans, strict=True)}
    starts = {index: span[0] for index, span in zip(indexes, spans, strict=True)}

    start, end, text = splice
    # Inside a run of white space there is nothing to go by, so take in the whole run.
    while start > 0 and start not in ends and start not in starts:
        start, text = start - 1, value[start - 1] + text
    while end < len(value) and end not in ends and end not in starts:
        end, text = end + 1, text + value[end]
    if end > indexes[-1] + 1:
        end, text = indexes[-1] + 1, text.rstrip()
    begin, finish = (ends.get(each, starts.get(each)) for each in (start, end))
    if begin is None or finish is None:
        return None

    if node.style == '"':
        text = json.dumps(text, ensure_ascii=False)[1:-1]
    elif node.style == "'":
        text = text.replace("'", "''")
    elif is_block:
        margin = " " * column(source, spans[0][0])
        text = re.sub(r"\n(?!\n)", "\n" + margin, text)
    if wrap and node.style != "|" and text.startswith(" "):
        line = source[begin - column(source, begin) : begin]
        if line.lstrip().startswith("--"):
            text = "\n" + line[: -len(line.lstrip())] + text[1:]
    return Splice(begin, finish, text)


def column(source: str, index: int) -> int:
    return index - source.rfind("\n", 0, index) - 1
