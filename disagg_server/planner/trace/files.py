"""The texts of a trace that is one file, a folder or a tar archive."""

import lzma
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from disagg_server.planner.trace.model import TraceError
from disagg_server.planner.trace.rows import decode

_ARCHIVES = (".tar", ".tar.xz", ".txz", ".tar.gz", ".tgz", ".tar.bz2")


class File(NamedTuple):
    """One file of a trace."""

    name: str  # inside its folder or archive. Empty if the trace is this file
    text: str

    def error(self, problem: object) -> TraceError:
        return TraceError(f"{self.name}: {problem}" if self.name else str(problem))


def read_files(path: Path) -> list[File]:
    """Of a folder or an archive, the JSON and JSONL files, in order of their names."""
    if path.is_dir():
        files = [
            (name, each.read_bytes())
            for each in path.rglob("*")
            if _is_json(name := each.relative_to(path).as_posix()) and each.is_file()
        ]
    elif path.name.lower().endswith(_ARCHIVES):
        files = _unpacked(path)
    else:
        files = [("", path.read_bytes())]
    return [File(name, decode(data)) for name, data in sorted(files)]


def _is_json(name: str) -> bool:
    """macOS adds hidden files to an archive."""
    path = PurePosixPath(name)
    return path.suffix.lower() in (".json", ".jsonl") and not path.name.startswith(".")


def _unpacked(path: Path) -> list[tuple[str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            return [
                (member.name, file.read())
                for member in archive
                if member.isfile()
                and _is_json(member.name)
                and (file := archive.extractfile(member))
            ]
    except (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError):
        raise TraceError("is not a tar archive, or is cut short.") from None
