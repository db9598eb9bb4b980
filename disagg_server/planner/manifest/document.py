"""Editing YAML by splicing its text, so that all else stays byte for byte.

Each splice is parsed again, and kept only if the whole text then means exactly what was asked.
"""

import re
from collections.abc import Callable
from typing import Any

from disagg_server.planner.manifest import layout
from disagg_server.planner.manifest.nodes import MERGE, Node, line_of, parse
from disagg_server.planner.manifest.scalars import Splice, difference, in_source, inline
from disagg_server.planner.manifest.values import ManifestError

# A document's number, then keys and indexes.
Where = tuple[str | int, ...]

_MISSING = object()


class Document:
    """A YAML text that is read by path, and edited by splicing."""

    def __init__(self, text: str) -> None:
        self._source = text.removeprefix("\ufeff")
        self._bom = "\ufeff" if self._source != text else ""
        newlines = set(re.findall(r"\r\n|\r|\n", text))
        self._newline = newlines.pop() if len(newlines) == 1 else "\n"
        self._source = self._source.replace(self._newline, "\n")
        self._is_json = self._source.lstrip().startswith("{")
        self._root = parse(self._source)
        # For what is costly to work out from the text. An edit empties it.
        self.memo: dict[Where, Any] = {}

    @property
    def text(self) -> str:
        return self._bom + self._source.replace("\n", self._newline)

    def get(self, where: Where, default: Any = None) -> Any:
        value = self._root.value
        for step in where:
            steps = range(len(value)) if isinstance(value, list) else value
            if not isinstance(steps, dict | range) or step not in steps:
                return default
            value = value[step]
        return value

    def mapping(self, where: Where) -> dict[str, Any]:
        value = self.get(where)
        return value if isinstance(value, dict) else {}

    def items(self, where: Where) -> list[Where]:
        value = self.get(where)
        return [(*where, index) for index in range(len(value))] if isinstance(value, list) else []

    def set(self, where: Where, value: Any) -> None:
        """Missing maps on the way are made."""
        old = self.get(where, _MISSING)
        if old == value and type(old) is type(value):
            return
        if old is _MISSING:
            self._add(where, value)
        elif isinstance(old, str) and isinstance(value, str) and len(old.split()) > 1:
            self.splice(where, difference(old, value))
        else:
            node = self._unshared(where, copy=False)
            assert node.parent
            quote = node.style if node.style in ("'", '"') else self._quote
            text = layout.written(self._source, value, node.parent, quote)
            self._commit(node, where, lambda _: value, layout.replace(self._source, node, text))

    def splice(self, where: Where, splice: Splice, *, wrap: bool = False) -> None:
        """Change part of a string."""
        node = self._unshared(where)
        value = splice.on(node.value)
        self._commit(
            node,
            where,
            lambda _: value,
            in_source(self._source, node, splice, wrap=wrap),
            in_source(self._source, node, splice, wrap=False),
            layout.replace(self._source, node, inline(value, "'")),
        )

    def insert_after(self, where: Where, value: str) -> None:
        """Add an item to a list."""
        parent, index = self._unshared(where[:-1]), int(where[-1])
        # Quote as the other items do: always, or only at need.
        quotes = (item.style for item in parent.children if '"' not in str(item.value))
        quote = next((style for style in quotes if style in ("'", '"')), "")
        has_plain = any(not item.style for item in parent.children)
        if (has_plain and inline(value) == value) or '"' in value:
            quote = ""
        text = inline(value, self._quote or quote)
        self._commit(
            parent,
            where[:-1],
            lambda old: [*old[: index + 1], value, *old[index + 1 :]],
            layout.insert(self._source, parent, index, text),
        )

    def delete(self, where: Where) -> None:
        if self.get(where, _MISSING) is _MISSING:
            return
        step = where[-1]
        parent, index = self._entry(where)
        while alias := self._alias_into(parent.entries()[index][1]):
            self._write_out(alias)
            parent, index = self._entry(where)

        def without(old: Any) -> Any:
            if isinstance(old, dict):
                return {key: value for key, value in old.items() if key != step}
            return old[:index] + old[index + 1 :]

        self._commit(parent, where[:-1], without, layout.remove(self._source, parent, index))

    def rename(self, where: Where, name: str) -> None:
        parent, index = self._entry(where)
        key = parent.entries()[index][0]
        self._commit(
            key,
            where[:-1],
            lambda old: {name if each == where[-1] else each: old[each] for each in old},
            Splice(key.body, key.end, inline(name, key.style)),
        )

    @property
    def _quote(self) -> str:
        return '"' if self._is_json else ""

    def _add(self, where: Where, value: Any) -> None:
        above, key = where[:-1], str(where[-1])
        if self.get(above) is None:
            self.set(above, {key: value})
            return
        parent = self._unshared(above)
        if parent.kind != "map":
            raise ManifestError(f"Line {self._line(parent)}: {above[-1]} must be a mapping.")
        text = layout.written(self._source, value, parent, self._quote)
        splices = self._places(parent, key, text)
        self._commit(parent, above, lambda old: old | {key: value}, *splices)

    def _places(self, parent: Node, key: str, text: str) -> list[Splice]:
        """For a new key: beside the short entries, where a reader sees it, or else last."""
        entry = layout.entry(inline(key, self._quote), text)
        short = [
            index
            for index, (first, last) in enumerate(parent.entries())
            if parent.is_block and "\n" not in self._source[first.start : last.end]
        ]
        return [layout.insert(self._source, parent, index, entry) for index in (*short[-1:], -1)]

    def _entry(self, where: Where) -> tuple[Node, int]:
        parent, step = self._unshared(where[:-1]), where[-1]
        if isinstance(step, int):
            return parent, step
        if step in parent.inherited():
            self._write_out(parent.own()[MERGE])
            return self._entry(where)
        return parent, [key.value for key, _ in parent.entries()].index(step)

    def _unshared(self, where: Where, *, copy: bool = True) -> Node:
        """The node at `where`, once no other place shares it through an alias.

        Without `copy`, the node itself may be an alias, for a caller that replaces it.
        """
        node = self._root
        for depth, step in enumerate(where, 1):
            if isinstance(step, int):
                node = node.children[step]
            elif step in node.own():
                node = node.own()[step]
            else:
                self._inherit(node, step)
                return self._unshared(where, copy=copy)
            is_replaced = depth == len(where) and not copy
            if is_replaced:
                alias = self._alias_into(node)
            elif node.target:
                alias = node
            else:
                alias = next((each for each in self._root.aliases if each.target is node), None)
            if alias:
                self._write_out(alias)
                return self._unshared(where, copy=copy)
        return node

    def _alias_into(self, node: Node) -> Node | None:
        inside = set(node.walk())
        outside = (each for each in self._root.aliases if each not in inside)
        return next((each for each in outside if each.target in inside), None)

    def _write_out(self, node: Node) -> None:
        """One step towards replacing an alias, or a `<<` entry, by what it stands for."""
        for merged in (node, node.parent):
            parent = merged and merged.parent
            if parent and parent.kind == "map" and parent.own().get(MERGE) is merged:
                if missing := [key for key in parent.inherited() if key not in parent.own()]:
                    self._inherit(parent, missing[0])
                else:
                    index = [key.value for key, _ in parent.entries()].index(MERGE)
                    self._keep(parent, layout.remove(self._source, parent, index))
                return
        assert node.parent
        texts = layout.copied(self._source, node, node.parent), inline(node.value)
        self._keep(node, *(layout.replace(self._source, node, text) for text in texts))

    def _inherit(self, parent: Node, key: str) -> None:
        node = parent.inherited()[key]
        texts = layout.copied(self._source, node, parent), inline(node.value)
        self._keep(parent, *(each for text in texts for each in self._places(parent, key, text)))

    def _keep(self, node: Node, *splices: Splice) -> None:
        self._commit(node, (), lambda same: same, *splices)

    def _commit(
        self, node: Node, where: Where, change: Callable[[Any], Any], *splices: Splice | None
    ) -> None:
        """Take the first splice that makes this change at `where`, and no other."""
        wanted = _changed(self._root.value, where, change)
        for splice in filter(None, splices):
            source = splice.on(self._source)
            try:
                root = parse(source)
            except ManifestError:
                continue
            if root.value == wanted:
                self._source, self._root, self.memo = source, root, {}
                return
        raise ManifestError(
            f"What starts near line {self._line(node)} cannot be edited without changing something "
            "else. Look for a key that is there twice, or write it in plain block style."
        )

    def _line(self, node: Node) -> int:
        return line_of(self._source, node.start)


def _changed(value: Any, where: Where, change: Callable[[Any], Any]) -> Any:
    if not where:
        return change(value)
    copy = value.copy()
    copy[where[0]] = _changed(value[where[0]], where[1:], change)
    return copy
