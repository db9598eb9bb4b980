"""Where in a YAML text an entry goes in or comes out, so that it looks like its neighbours."""

import re
from typing import Any

from disagg_server.planner.manifest.nodes import Node
from disagg_server.planner.manifest.scalars import Splice, column, inline

_STEP = 2


def written(source: str, value: Any, parent: Node, quote: str = "") -> str:
    """A new value of `parent`. A block starts with its line break."""
    if isinstance(value, dict) and value and parent.is_block:
        return _block(value, column(source, parent.body) + _STEP, quote)
    return inline(value, quote)


def copied(source: str, node: Node, parent: Node) -> str:
    """A node's own text without its anchors, indented to be a value of `parent`."""
    node = node.target or node
    text = source[node.body : node.end]
    for inner in reversed(list(node.walk())[1:]):
        start, body = inner.start - node.body, inner.body - node.body
        if anchor := re.match(r"&\S+ *", text[start:body]):
            before = text[:start].rstrip(" ") if inner.is_block else text[:start]
            text = before + text[start + anchor.end() :]
    margin = column(source, parent.body)
    if node.is_block:
        margin += _STEP
        text = "\n" + " " * column(source, node.body) + text
    shift = margin - column(source, (node if node.is_block else node.parent or node).body)
    if shift < 0:
        text = re.sub(rf"\n {{0,{-shift}}}", "\n", text)
    else:
        text = re.sub(r"\n(?!\r?\n)", "\n" + " " * shift, text)
    return text.lstrip() if parent.kind == "list" else text


def replace(source: str, node: Node, text: str) -> Splice:
    start, end = node.body, node.end
    if node.is_block:
        start = len(source[:start].rstrip())
    if "\n" in text and not node.in_flow:
        # A comment after the old value stays on its line.
        end = _line_end(source, end)
        text = text.replace("\n", source[node.end : end] + "\n", 1)
        if re.match(r"\s", text):
            return Splice(len(source[:start].rstrip(" ")), end, text)
    needs_space = node.is_block or start == node.end
    return Splice(start, end, " " + text if needs_space else text)


def entry(key: str, text: str) -> str:
    return f"{key}:{text}" if text.startswith("\n") else f"{key}: {text}"


def insert(source: str, parent: Node, after: int, text: str) -> Splice:
    """Add an entry after the one at that index."""
    if not parent.children:
        return Splice(parent.body + 1, parent.body + 1, text)
    first, last = parent.entries()[after]
    if parent.is_block:
        end = _line_end(source, last.end)
        dash = "- " if parent.kind == "list" else ""
        return Splice(end, end, "\n" + " " * column(source, parent.body) + dash + text)
    margin = _before(source, first.start)
    return Splice(last.end, last.end, (", " if margin.strip() else ",\n" + margin) + text)


def remove(source: str, parent: Node, index: int) -> Splice:
    entries = parent.entries()
    first, last = entries[index]
    start, end = first.start, last.end
    if not parent.is_block:
        if comma := re.compile(r"\s*, *").match(source, end):
            end = comma.end()
        elif index and "#" not in source[entries[index - 1][1].end : start]:
            return Splice(entries[index - 1][1].end, end)
        if _before(source, start).strip() or source[end : _line_end(source, end)].strip():
            return Splice(len(source[:start].rstrip(" ")) if source[end] == "\n" else start, end)
    elif len(entries) == 1:
        return replace(source, parent, "{}" if parent.kind == "map" else "[]")
    elif parent.kind == "list":
        start = parent.body
        if index:
            dash = re.compile(r"(?m)^ *(-)(?=\s)").search(source, entries[index - 1][1].end)
            start = dash.start(1) if dash else first.start
    end = source.find("\n", end) + 1 or len(source)
    if _before(source, start).strip():
        # It shares its line with a list's dash, so the next entry moves up.
        return Splice(start, len(source) - len(source[end:].lstrip()))
    return Splice(start - column(source, start), end)


def _block(value: dict[str, Any], margin: int, quote: str) -> str:
    text = ""
    for key, each in value.items():
        is_block = isinstance(each, dict) and each
        inner = _block(each, margin + _STEP, quote) if is_block else inline(each, quote)
        text += "\n" + " " * margin + entry(inline(key), inner)
    return text


def _before(source: str, index: int) -> str:
    return source[index - column(source, index) : index]


def _line_end(source: str, index: int) -> int:
    found = re.compile(r"\r?\n").search(source, index)
    return found.start() if found else len(source)
