"""Splitting a shell script into commands and words, each with its place in the script.

`shlex` gives no places, and knows neither redirections, substitutions nor here-documents.
"""

import re
from dataclasses import dataclass, field

from disagg_server.planner.manifest.scalars import Splice
from disagg_server.planner.manifest.values import ManifestError

_GAP = re.compile(r"(?:[ \t\r]|\\\n)*")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|[<>][&|]?)(?!\()")
_ARRAY = re.compile(r"(\w+)\+?=\(")
_SAFE = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_CLOSERS = {"$(": ")", "${": "}", "<(": ")", ">(": ")"}


@dataclass
class Word:
    """One word of a shell command, with the position of each of its characters."""

    start: int
    end: int = 0
    text: str = ""  # without its quotes; variables stay as written
    # For each character of `text`: its place in the script, and the quote that protects it.
    spans: list[tuple[int, int]] = field(default_factory=list)
    quotes: str = ""

    def add(self, character: str, start: int, end: int, quote: str) -> None:
        self.text += character
        self.spans.append((start, end))
        self.quotes += quote


@dataclass
class Command:
    """One simple command of a shell script."""

    words: list[Word] = field(default_factory=list)
    writes: Word | None = None  # the file after `>`
    here_document: str | None = None


@dataclass
class Script:
    """A shell script's commands and array assignments."""

    commands: list[Command] = field(default_factory=lambda: [Command()])
    arrays: dict[str, list[Word]] = field(default_factory=dict)


def parse_script(text: str) -> Script:
    script = Script()
    array: list[Word] | None = None
    here_documents: list[tuple[Command, str]] = []
    at = 0
    while (at := _skip_gap(text, at)) < len(text):
        command = script.commands[-1]
        if text[at] == "#":
            at += len(text[at:].partition("\n")[0])
        elif found := _REDIRECTION.match(text, at):
            word = _word(text, _skip_gap(text, found.end()))
            at = word.end
            if found[1] in ("<<", "<<-"):
                here_documents.append((command, word.text))
            elif found[0] == ">":
                command.writes = word
        elif found := _ARRAY.match(text, at):
            array, at = script.arrays.setdefault(found[1], []), found.end()
        elif text[at] in "\n;&|()":
            if text[at] == ")":
                array = None
            at += 1
            while text[at - 1] == "\n" and here_documents:
                reader, delimiter = here_documents.pop(0)
                last = re.compile(rf"(?m)^\t*{re.escape(delimiter)}$\n?|\Z").search(text, at)
                assert last
                reader.here_document, at = text[at : last.start()], last.end()
            script.commands.append(Command())
        else:
            word = _word(text, at)
            (command.words if array is None else array).append(word)
            at = word.end
    return script


def quoted(text: str) -> str:
    # Double quotes, since Dynamo's operator wraps a multi-node script in single ones.
    return text if _SAFE.fullmatch(text) else f'"{_escaped(text)}"'


def rewrite(script: str, word: Word, change: Splice) -> Splice:
    """A change to a word's text, as a change to the script that keeps the word's quoting."""
    wanted = change.on(word.text)
    if word.text:
        is_insertion = change.start == change.end
        index = max(change.start - is_insertion, 0)
        start = word.spans[index][is_insertion and change.start > 0]
        end = start if is_insertion else word.spans[change.end - 1][1]
        quote = word.quotes[index]
        splice = Splice(start, end, _escaped(change.text) if quote == '"' else change.text)
        try:
            if _word(splice.on(script), word.start).text == wanted:
                return splice
        except ManifestError:
            pass
    return Splice(word.start, word.end, quoted(wanted))


def removal(script: str, start: int, end: int) -> Splice:
    """Take out these words and one gap, so that no empty line or loose backslash is left."""
    before = start
    while gap := re.search(r"(?:[ \t]|\\\n)\Z", script[max(before - 2, 0) : before]):
        before -= len(gap[0])
    after = _skip_gap(script, end)
    opens_line = before == 0 or "\n" in script[before - 1 : start]
    closes_line = after == len(script) or "\n" in script[end : after + 1]
    if opens_line and not closes_line:
        return Splice(start, after)
    return Splice(before - (script[before - 1 : before] == "\n" and closes_line), end)


def separator(script: str, words: list[Word]) -> str:
    """What goes before a new flag: a line continuation, if the last flag has one."""
    flags = [index for index, word in enumerate(words) if index and word.text.startswith("--")]
    gap = script[words[flags[-1] - 1].end : words[flags[-1]].start] if flags else ""
    return gap if "\n" in gap and _GAP.fullmatch(gap) and gap.replace("\\\n", "") else " "


def _escaped(text: str) -> str:
    return re.sub(r'[\\"`]', r"\\\g<0>", text)


def _skip_gap(text: str, at: int) -> int:
    found = _GAP.match(text, at)
    return found.end() if found else at


def _word(text: str, at: int) -> Word:
    word, quote = Word(at), " "
    while at < len(text):
        character, pair = text[at], text[at : at + 2]
        opens = character == "`" or (pair in _CLOSERS and (character == "$" or quote == " "))
        step = 1
        if character in "'\"" and quote in (" ", character):
            quote = character if quote == " " else " "
        elif quote == "'":
            word.add(character, at, at + 1, quote)
        elif character == "\\" and len(pair) == 2 and (quote == " " or pair[1] in '\\"$`\n'):
            step = 2
            if pair[1] != "\n":
                word.add(pair[1], at, at + 2, "'" if pair[1] == "$" else quote)
        elif opens:
            step = _substitution_end(text, at) - at
            for index in range(at, at + step):
                word.add(text[index], index, index + 1, quote)
        elif quote == " " and character in " \t\r\n;&|()<>":
            break
        else:
            word.add(character, at, at + 1, quote)
        at += step
    if quote != " ":
        raise ManifestError(f"A shell script has a {quote} that is never closed.")
    word.end = at
    return word


def _substitution_end(text: str, start: int) -> int:
    closer = _CLOSERS.get(text[start : start + 2], "`")
    at, depth = start + 1 + (closer != "`"), 1
    while at < len(text):
        if text[at] == closer and not (depth := depth - 1):
            return at + 1
        depth += text[at] + closer in ("()", "{}")
        skipped = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL).match(text, at)
        at = skipped.end() if skipped else len(text)
    raise ManifestError(f"A shell script has a {text[start : start + 2]} that is never closed.")
