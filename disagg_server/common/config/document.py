"""Reading a YAML file, whatever encoding and line endings its editor used."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from disagg_server.common.config.errors import ConfigError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_document(
    path: Path, needs: str = "context_servers and generation_servers"
) -> dict[Any, Any]:
    """Read the file's mapping. Errors never quote a line, because it may hold a secret."""
    text = read_text(path)
    try:
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(error, text.split("\n"))) from None
    except yaml.YAMLError:
        raise ConfigError("the file holds control characters. Save it as plain text.") from None

    if not documents:
        raise ConfigError(f"the file is empty. Add {needs}.")
    if len(documents) > 1:
        raise ConfigError("the file holds several YAML documents. Remove the `---` between them.")
    if not isinstance(documents[0], dict):
        raise ConfigError(
            "the file must be a mapping of `key: value` lines, such as `port: 8000`, "
            "with a space after each colon."
        )
    return documents[0]


def read_text(path: Path) -> str:
    try:
        return _decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}. Check the path.") from None


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: is not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page has no-break spaces, which YAML would take as part of a key.
    return re.sub(
        r"(?m)^[ \xa0-]+|(?<=:)[ \xa0]+|[ \xa0]+$", lambda m: m[0].replace("\xa0", " "), text
    )


class _Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        # YAML allows a tab anywhere but in indentation. PyYAML allows none.
        while True:
            super().scan_to_next_token()
            if self.peek() != "\t" or self._in_indentation():
                return
            self.forward()

    def _in_indentation(self) -> bool:
        before = self.buffer[self.pointer - self.column : self.pointer]
        rest = self.buffer[self.pointer :].partition("\n")[0].strip(" \t\0")
        return not before.strip() and bool(rest) and not rest.startswith("#")

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            # Building depth first makes a mapping that contains itself an error.
            return super().construct_object(node, deep=True)
        except ValueError:
            line = node.start_mark.line + 1
            raise ConfigError(
                f"line {line}: looks like a date or a number, but is none. Put it in quotes."
            ) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        first: dict[str, tuple[int, Any]] = {}
        for key, value_node in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                line, value = key.start_mark.line + 1, self.construct_object(value_node)
                first_line, first_value = first.setdefault(key.value, (line, value))
                if first_value is not value and first_value != value:
                    raise ConfigError(
                        f"line {line}: {key.value}: is already set to something else on line "
                        f"{first_line}. Keep one of the two."
                    )
        return super().construct_mapping(node, deep)


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    line = lines[number] if number < len(lines) else ""
    if re.match(r" *\t", line):
        return f"line {number + 1}: is indented with a tab. YAML needs spaces."
    if line.startswith("```"):
        return f"line {number + 1}: is a Markdown fence. Remove the lines that start with ```."
    if re.search(r"(?<![\"'/])\[[0-9a-fA-F:]+\]:\d", line):
        return f'line {number + 1}: an IPv6 address needs quotes in YAML, as in "[::1]:8001".'
    # PyYAML repeats an unknown tag or alias, which is what a secret that starts with ! or * is.
    problem = re.sub(r"(tag|alias|handle) ['\"].*", r"\1", error.problem or "syntax error")
    if error.context_mark and error.context_mark.line != number:
        problem += f", in what starts on line {error.context_mark.line + 1}"
    return (
        f"line {number + 1}: is not valid YAML ({problem}). Check the indentation and the space "
        "after each colon, and quote a value that has special characters."
    )
