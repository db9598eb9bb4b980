"""Reading and writing a file in the encoding that it has."""

import codecs
from pathlib import Path

from disagg_server.planner import atomic
from disagg_server.planner.manifest.values import ManifestError

# These codecs leave the byte order mark in the text, so it is written back too.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read(path: Path, *, errors: str = "strict") -> tuple[str, str]:
    """The text and its encoding."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ManifestError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw[:2].count(0) == 1:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding, errors), encoding
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ManifestError(f"{path}: Line {line} is not UTF-8. Save the file as UTF-8.") from None


def write(path: Path, data: bytes) -> None:
    """Write atomically, since the path may be that of the input."""
    try:
        atomic.write_bytes(path, data)
    except OSError as error:
        raise ManifestError(f"Cannot write {path}: {error.strerror}.") from None
