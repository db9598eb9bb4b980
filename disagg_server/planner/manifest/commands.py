"""The commands that a container runs, whether as a list of arguments or as a shell script."""

import posixpath
import re
from dataclasses import dataclass, field, replace

from disagg_server.planner.manifest import shell
from disagg_server.planner.manifest.container import Container, Variables, expand
from disagg_server.planner.manifest.document import Document, Where
from disagg_server.planner.manifest.scalars import Splice
from disagg_server.planner.manifest.values import ManifestError

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_ASSIGNMENT = re.compile(r"(\w+)=")


@dataclass(frozen=True)
class Argument:
    """An item of `command` or `args`, or a word of the script that such an item holds."""

    text: str  # as written, without quotes
    value: str | None  # with its variables replaced, if the manifest sets them
    where: Where
    word: shell.Word | None = None
    in_array: bool = False
    variable: str | None = None  # the variable that it came out of, which is not ours to edit


@dataclass
class Command:
    """One command of a container, with edits that keep the form in which it was written."""

    document: Document
    arguments: list[Argument]
    written: list[Argument]  # the same, before arrays and variables were opened
    files: dict[str, str] = field(default_factory=dict)  # what its script has written by then

    def rewrite(self, argument: Argument, change: Splice) -> None:
        _check_editable(argument)
        if argument.word:
            script = self.document.get(argument.where)
            self.document.splice(argument.where, shell.rewrite(script, argument.word, change))
        else:
            self.document.set(argument.where, change.on(argument.text))

    def remove(self, arguments: list[Argument]) -> None:
        """Remove a flag, or a flag and its value."""
        first, last = arguments[0], arguments[-1]
        _check_editable(first)
        script = self.document.get(first.where)
        if first.word and last.word and first.where == last.where and not last.variable:
            splice = shell.removal(script, first.word.start, last.word.end)
            if splice.on(script).strip():
                self.document.splice(first.where, splice)
            else:
                self.document.delete(first.where)
        elif first is last:
            self.document.delete(first.where)
        else:
            self.remove([last])
            self.remove([first])

    def append(self, *texts: str) -> None:
        """Add arguments at the end, which is before any pipe, redirection or next command."""
        last = self.written[-1]
        if last.word:
            words = [each.word for each in self.written if each.word and each.where == last.where]
            gap = shell.separator(self.document.get(last.where), words)
            text = gap + " ".join(map(shell.quoted, texts))
            self.document.splice(last.where, Splice(last.word.end, last.word.end, text), wrap=True)
        else:
            for offset, text in enumerate(texts):
                self.document.insert_after((*last.where[:-1], int(last.where[-1]) + offset), text)


def commands_of(container: Container) -> list[Command]:
    memo = container.document.memo
    if container.where not in memo:
        memo[container.where] = _commands(container)
    commands: list[Command] = memo[container.where]
    return commands


def command_at(container: Container, index: int) -> Command:
    return commands_of(container)[index]


def _commands(container: Container) -> list[Command]:
    document, variables = container.document, container.variables()
    items: list[Argument] = []
    for key in ("command", "args"):
        if not isinstance(document.get((*container.where, key)), list | None):
            raise ManifestError(f"A container's {key} must be a list. Put a dash before the value.")
        for where in document.items((*container.where, key)):
            if (value := document.get(where)) is not None:
                text = str(value).lower() if isinstance(value, bool) else str(value)
                items.append(Argument(text, expand(text, variables), where))
    if not items:
        return []
    if (index := _script_index(items)) is not None:
        # The item after a script is its $0.
        return _script(document, items[index], items[index + 2 :], variables)
    arguments = []
    for item in items:
        if re.match(r"--?[\w.-]+\s+\S", item.text):  # several arguments in one item
            words = shell.parse_script(item.text).commands[0].words
            arguments += [_argument(word, item.where, variables) for word in words]
        else:
            arguments.append(item)
    return [Command(document, arguments, arguments)]


def _script_index(items: list[Argument]) -> int | None:
    # With no command of its own, the operator gives a container `sh -c`.
    if len(items[0].text.split()) > 1 and not items[0].text.startswith("-"):
        return 0
    has_shell = False
    for index, item in enumerate(items[:-1]):
        if has_shell and re.fullmatch(r"-[a-z]*c[a-z]*", item.text):
            return index + 1 + (items[index + 1].text == "--" and index + 2 < len(items))
        has_shell |= posixpath.basename(item.text) in _SHELLS
    return None


def _script(
    document: Document, item: Argument, positional: list[Argument], variables: Variables
) -> list[Command]:
    script = shell.parse_script(item.text)
    commands: list[Command] = []
    files: dict[str, str] = {}
    assigned: Variables = {}
    for each in script.commands:
        known = variables | assigned
        written = [_argument(word, item.where, known) for word in each.words]
        if each.writes and each.here_document is not None:
            files[_argument(each.writes, item.where, known).value or ""] = each.here_document
        _assign(written, assigned)
        arguments: list[Argument] = []
        for argument in written:
            array = re.fullmatch(r"\$\{(\w+)\[[@*]\]\}", argument.text)
            if array and array[1] in script.arrays:
                words = [_argument(word, item.where, known) for word in script.arrays[array[1]]]
                arguments += [replace(word, in_array=True) for word in words]
            elif argument.text in ("$@", "${@}", "$*"):
                arguments += positional
            else:
                arguments += _split(argument)
        if positional and arguments and arguments[-1] is positional[-1]:
            written += positional
        if arguments:
            commands.append(Command(document, arguments, written, files))
    return commands


def _argument(word: shell.Word, where: Where, variables: Variables) -> Argument:
    return Argument(word.text, expand(word.text, variables, word.quotes), where, word)


def _assign(words: list[Argument], assigned: Variables) -> None:
    if words and words[0].text in ("export", "readonly", "local", "declare"):
        words = words[1:]
    if all(_ASSIGNMENT.match(word.text) for word in words):
        for word in words:
            name = word.text.partition("=")[0]
            value = word.value and word.value.partition("=")[2]
            # Which of two assignments runs is not known here.
            assigned[name] = value if assigned.get(name, value) == value else None


def _split(argument: Argument) -> list[Argument]:
    """A variable without quotes may hold any number of arguments."""
    parts = (argument.value or "").split()
    is_bare = argument.text.startswith("$") and argument.word and argument.word.quotes[0] == " "
    if is_bare and any(part.startswith("-") for part in parts):
        return [Argument(part, part, argument.where, variable=argument.text) for part in parts]
    return [argument]


def _check_editable(argument: Argument) -> None:
    if argument.variable:
        raise ManifestError(
            f"{argument.text} has to change, but it comes from {argument.variable}. "
            "Move it out of that variable and into the command."
        )
