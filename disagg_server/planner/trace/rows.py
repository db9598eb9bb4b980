"""From a file's bytes to rows of named values, which still have the file's spelling."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from disagg_server.planner.trace.formats import (
    AZURE,
    BLOCKS,
    OUTPUT,
    PROMPT,
    SESSION,
    TIME,
    Format,
    columns_of,
    format_of,
    plain,
)
from disagg_server.planner.trace.model import TraceError

_REQUIRED = (TIME, PROMPT, OUTPUT)
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_COMMENTS = r"(?:\s|\ufeff|(?:#|//|```).*)*+"
# A spreadsheet's error value, such as #N/A or #REF!, is a bad cell and no comment.
_is_comment = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)").match


class Row(NamedTuple):
    """One request, as the file spells it."""

    line: int
    values: dict[str, object]  # by our names for the format's columns
    format: Format
    cells: Sequence[tuple[str, object]]  # every column, by the file's name for it

    @property
    def is_timed(self) -> bool:
        """A turn of a session need not be."""
        return self.values.get(TIME) not in (None, "") or not self.extra(SESSION)

    def extra_value(self, column: str) -> object:
        """Of a column that no format needs."""
        wanted = plain(column)
        return next((value for name, value in self.cells if plain(name) == wanted), None)

    def extra(self, column: str) -> str:
        """Empty if the row has no such value."""
        value = self.extra_value(column)
        return "" if value is None else str(value).strip()


def read_rows(text: str) -> list[Row]:
    if not text.strip():
        raise TraceError("is empty.")
    if re.match(_COMMENTS + r"(\[\s*)?\{", text):
        return list(_json_rows(text))
    return _table_rows(text)


def decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise TraceError("is a workbook or an archive. Save it as CSV, or unpack it.")
    # What cannot be decoded is harmless in a title, and in a value it fails with its line.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _check_distinct(columns: Sequence[str | None], line: int) -> None:
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise TraceError(f"line {line}: has {column} twice. Remove one.")


class _Pairs(list[tuple[str, object]]):
    """A JSON object that keeps a repeated key, for us to refuse."""


def _json_rows(text: str) -> Iterator[Row]:
    """One object a line; also spread over lines, or as the items of one array."""
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs)
    gap = re.compile(rf"(?:{_COMMENTS}[\[\],])*+{_COMMENTS}")
    line, start, end = 1, 0, 0
    while (found := gap.match(text, end)) and found.end() < len(text):
        line += text.count("\n", start, found.end())
        start = found.end()
        try:
            pairs, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise TraceError(f"line {line}: is not valid JSON. {_problem(error)}.") from None
        if not isinstance(pairs, _Pairs):
            raise TraceError(f"line {line}: is not a JSON object.")
        names = [name for name, _ in pairs]
        columns = columns_of(names)
        _check_distinct(columns, line)
        values = {key: value for key, (_, value) in zip(columns, pairs, strict=True) if key}
        missing = [column for column in _REQUIRED if column not in values]
        if missing and (missing != [TIME] or plain(SESSION) not in map(plain, names)):
            raise TraceError(f"line {line}: has no {missing[0]}.")
        format = format_of(names)
        yield Row(line, values, format._replace(time_unit=format.time_unit or "ms"), pairs)


def _problem(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "Too large"
    # Before Python 3.13, the decoder blames the bracket and not the comma.
    before, at = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    if before.endswith(",") and at in ("}", "]"):
        return f"Remove the comma before {at}"
    return error.msg


def _table_rows(text: str) -> list[Row]:
    header_line, delimiter, header = _find_header(text)
    columns, format = columns_of(header), format_of(header)
    _check_distinct(columns, header_line)
    rows = []
    for line, cells in _records(text, delimiter, header_line):
        if not any(cells) or _is_comment(cells[0]):
            continue
        if cells[columns.index(TIME) :][:1] == [header[columns.index(TIME)]]:
            if columns_of(cells) == columns:  # files that were joined
                continue
            raise TraceError(f"line {line}: is a header unlike that of line {header_line}.")
        if columns[0] is None and re.fullmatch(r"(?i)(grand )?totals?:?|sum", cells[0]):
            raise TraceError(f"line {line}: is a row of totals, not a request. Remove it.")
        if any(cells[len(columns) :]) or any(columns[len(cells) :]):
            raise TraceError(
                f"line {line}: has {len(cells)} of the header's {len(columns)} columns."
                if len(cells) < len(columns)
                else f"line {line}: has more values than the header has columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        values: dict[str, object] = {k: v for k, v in zip(columns, cells, strict=False) if k}
        rows.append(Row(line, values, format, list(zip(header, cells, strict=False))))
    return rows


def _records(text: str, delimiter: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text).readlines()[skip:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip().strip("\ufeff\u200b") for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error:
        raise TraceError(f"line {line}: is not CSV. Look for a quote that is left open.") from None


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its names. Whatever stands above it is a title."""
    nearest: tuple[int, list[str]] = (0, list(AZURE.columns.values()))
    for line, content in enumerate(text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            for _, names in _records(content[:10_000], delimiter, 0):
                while names and not names[-1]:
                    names.pop()
                columns = columns_of(names)
                called = (format_of(names) if PROMPT in columns else AZURE).columns
                missing = [called[key] for key in _REQUIRED if key not in columns]
                if not missing:
                    return line, delimiter, names
                if len(missing) < len(nearest[1]):
                    nearest = line, missing
    if nearest[0]:
        raise TraceError(f"line {nearest[0]}: the header has no {' and no '.join(nearest[1])}.")
    raise TraceError(
        f"is neither Mooncake or Bailian JSONL, with {TIME}, {PROMPT}, {OUTPUT} and {BLOCKS} on "
        f"each line, nor Azure CSV, with the columns {', '.join(AZURE.columns.values())}. "
        "docs/reference/simulate.md lists the other formats."
    )
