"""YAML as a tree that knows where each value stands in the text.

PyYAML's own composer resolves aliases and so forgets where they stood. Hence this one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from disagg_server.planner.manifest.values import ManifestError

MERGE = "<<"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 100
_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*(?:\s+(?:#.*)?)*)*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE", "yes", "on"), True),
    **dict.fromkeys(("false", "False", "FALSE", "no", "off"), False),
}


@dataclass(eq=False)
class Node:
    """A YAML value, with its position in the text."""

    kind: Literal["scalar", "map", "list", "alias"]
    parent: "Node | None"
    start: int
    body: int  # after any anchor and tag
    end: int
    style: str = ""  # a scalar's quote or block indicator, or "flow"
    value: Any = None
    children: list["Node"] = field(default_factory=list)  # a map's keys and values, in turn
    target: "Node | None" = None  # of an alias
    aliases: Sequence["Node"] = ()  # of the root: all in the text

    @property
    def in_flow(self) -> bool:
        return self.parent is not None and self.parent.style == "flow"

    @property
    def is_block(self) -> bool:
        return self.kind in ("map", "list") and self.style != "flow"

    def entries(self) -> list[tuple["Node", "Node"]]:
        """The first and last node of each: a key and its value, or an item twice."""
        if self.kind == "map":
            return list(zip(self.children[::2], self.children[1::2], strict=True))
        return [(item, item) for item in self.children]

    def own(self) -> dict[str, "Node"]:
        return {str(key.value): value for key, value in self.entries()}

    def inherited(self) -> dict[str, "Node"]:
        """What a map gets through `<<`, whether or not it overrides it."""
        merged = self.own().get(MERGE)
        if merged is None:
            return {}
        merged = merged.target or merged
        found: dict[str, Node] = {}
        for each in merged.children if merged.kind == "list" else [merged]:
            source = each.target or each
            if source.kind == "map":
                found = source.inherited() | source.own() | found
        found.pop(MERGE, None)
        return found

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse(text: str) -> Node:
    """A list of the text's documents."""
    root = top = Node("list", None, 0, 0, len(text))
    anchors: dict[str, Node] = {}
    depth = 0
    for event in _events(text):
        if isinstance(event, yaml.CollectionEndEvent):
            _close(top, event.end_mark.index)  # type: ignore[union-attr]
            top, depth = top.parent or root, depth - 1
        elif isinstance(event, yaml.NodeEvent):
            node = _open(text, event, top, anchors)
            top.children.append(node)
            if node.target:
                root.aliases = [*root.aliases, node]
            if isinstance(event, yaml.CollectionStartEvent):
                top, depth = node, depth + 1
                if depth > _MAX_DEPTH:
                    raise ManifestError(f"Line {line_of(text, node.start)} is nested too deeply.")
    root.value = [document.value for document in root.children]
    return root


def line_of(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Check its indentation and quotes."
        if re.match(r" *\t", "".join(text.split("\n")[line - 1 : line])):
            hint = "It is indented with a tab, and YAML needs spaces."
        elif "\xa0" in text:
            hint = "Replace the no-break spaces, which come from pasting, with plain ones."
        elif "```" in text:
            hint = "Remove the Markdown fences."
        elif re.search(r"(?m)^\s*\{\{", text):
            hint = "Render the template first."
        raise ManifestError(f"Line {line} is not valid YAML ({error.problem}). {hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ManifestError("The text holds control characters. Save it as plain text.") from None


def _open(text: str, event: Any, parent: Node, anchors: dict[str, Node]) -> Node:
    start, end = event.start_mark.index, event.end_mark.index
    if isinstance(event, yaml.AliasEvent):
        target = anchors.get(event.anchor or "")
        if target is None or (target.kind != "scalar" and target.value is None):
            raise ManifestError(
                f"Line {line_of(text, start)} has an alias with no anchor before it."
            )
        return Node("alias", parent, start, start, end, value=target.value, target=target)

    properties = _ANCHOR_AND_TAG.match(text, start) if event.anchor or event.tag else None
    node = Node("scalar", parent, start, properties.end() if properties else start, end)
    if isinstance(event, yaml.ScalarEvent):
        node.style, node.body = event.style or "", min(node.body, end)
        is_key = parent.kind == "map" and len(parent.children) % 2 == 0
        is_text = node.style or is_key or (event.tag or "").endswith(":str")
        node.value = event.value if is_text else typed(event.value)
        if node.style in ("|", ">"):
            node.end = start + len(text[start:end].rstrip())
    else:
        node.kind = "map" if isinstance(event, yaml.MappingStartEvent) else "list"
        node.style = "flow" if event.flow_style else ""
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _close(node: Node, end: int) -> None:
    # A block ends, for the parser, where the next thing starts.
    node.end = node.children[-1].end if node.is_block else end
    if node.kind == "list":
        node.value = [item.value for item in node.children]
    else:
        members = node.inherited() | node.own()
        node.value = {key: each.value for key, each in members.items() if key != MERGE}


def typed(plain: str) -> Any:
    if number := _NUMBER.fullmatch(plain):
        return float(plain) if number[1] else int(plain)
    return _WORDS.get(plain, plain)
