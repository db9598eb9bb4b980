"""An engine's flags as argparse reads them: any alias or abbreviation, and the last one wins."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from disagg_server.planner.manifest.commands import Argument, Command
from disagg_server.planner.manifest.scalars import Splice


class Flag:
    """An engine's command-line flag, with all its names. Edits write the first name."""

    def __init__(self, *names: str, switch: bool = False) -> None:
        self.names = names
        self.is_switch = switch

    def __str__(self) -> str:
        return self.names[0]


@dataclass(frozen=True)
class Use:
    """One occurrence of a flag."""

    arguments: list[Argument]  # the flag, and its value if that stands apart
    offset: int | None  # where the value starts in the last of them, if there is one

    @property
    def text(self) -> str | None:
        return None if self.offset is None else self.arguments[-1].text[self.offset :]

    @property
    def value(self) -> str | None:
        value = self.arguments[-1].value
        return None if self.offset is None or value is None else value[self.offset :]


class Flags:
    """Reads and edits the flags of one command."""

    def __init__(self, command: Callable[[], Command], known: Sequence[Flag] = ()) -> None:
        """`command` is called again after each edit, since places in the text have moved."""
        self.command = command
        self._names = [(name, flag) for flag in known for name in flag.names]
        self._by_name: dict[str, Flag | None] = dict(self._names)  # and abbreviations, as met

    def lookup(self, name: str) -> Flag | None:
        name = name.replace("_", "-")
        if name not in self._by_name and name.startswith("--") and len(name) > 3:
            matches = {flag for full, flag in self._names if full.startswith(name)}
            self._by_name[name] = matches.pop() if len(matches) == 1 else None
        return self._by_name.get(name)

    def uses(self, flag: Flag) -> list[Use]:
        arguments = self.command().arguments
        found = []
        for argument, following in zip(arguments, [*arguments[1:], None], strict=True):
            name, equals, _ = argument.text.partition("=")
            if name not in flag.names and self.lookup(name) is not flag:
                continue
            if equals:
                found.append(Use([argument], len(name) + 1))
            elif flag.is_switch or following is None or re.match(r"-[-a-z]", following.text):
                found.append(Use([argument], None))
            else:
                found.append(Use([argument, following], 0))
        return found

    def last(self, flag: Flag) -> Use | None:
        return next(reversed(self.uses(flag)), None)

    def value(self, flag: Flag) -> str | None:
        use = self.last(flag)
        return use.value if use else None

    def set(self, flag: Flag, value: object) -> None:
        """Leave one use of the flag, where it was and as it was spelled."""
        text = str(value)
        while use := self._stale(flag, text):
            if use.offset is None:
                self.command().remove(use.arguments)
            else:
                last = use.arguments[-1]
                self.command().rewrite(last, Splice(use.offset, len(last.text), text))
        # An array's parts may each be under an `if`, so none of them counts as a repeat.
        while (plain := [u for u in self._editable(flag) if not u.arguments[0].in_array])[1:]:
            self.command().remove(plain[0].arguments)
        if self.value(flag) != text:
            self.command().append(str(flag), text)

    def update(self, flag: Flag, value: object) -> None:
        """Set the flag only if it is there."""
        if self.uses(flag):
            self.set(flag, value)

    def add(self, switch: Flag) -> None:
        if not self.uses(switch):
            self.command().append(str(switch))

    def remove(self, *flags: Flag) -> None:
        for flag in flags:
            while use := self.last(flag):
                self.command().remove(use.arguments)

    def _editable(self, flag: Flag) -> list[Use]:
        return [use for use in self.uses(flag) if not use.arguments[0].variable]

    def _stale(self, flag: Flag, text: str) -> Use | None:
        return next((use for use in self._editable(flag) if use.text != text), None)
