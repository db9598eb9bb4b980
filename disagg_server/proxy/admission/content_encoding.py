"""Request bodies with a Content-Encoding. Only gzip is read."""

import zlib
from collections.abc import Iterable, Iterator

from disagg_server.common.core.errors import ApiError

UNSUPPORTED_ENCODING = "unsupported_encoding"

_GZIP_FORMAT = 16 + zlib.MAX_WBITS
# One step reads and writes at most this much, which takes about a millisecond.
_INPUT_BYTES, _OUTPUT_BYTES = 32 << 10, 256 << 10
# Files that were gzipped apart and then joined are valid gzip. Each costs a new decompressor.
_MAX_MEMBERS = 4096


def is_gzipped(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Raises a 415 for any other encoding."""
    given = b""
    for name, value in headers:
        if name == b"content-encoding":
            given += b"," + value
    if not given:
        return False
    names = map(str.strip, given.decode("latin-1").lower().split(","))
    codings = ", ".join(name for name in names if name not in ("", "identity"))
    if codings not in ("", "gzip", "x-gzip"):
        raise ApiError(
            415,
            f"The request's Content-Encoding, `{codings[:100]}`, is not supported. "
            "Send the body as gzip, or uncompressed.",
            code=UNSUPPORTED_ENCODING,
            headers=((b"accept-encoding", b"gzip"),),
        )
    return bool(codings)


def gunzip(body: bytes) -> Iterator[bytes]:
    """The content in small pieces, some empty, so that the caller can pause or stop at a limit.

    The `gzip` module would read any number of empty members, or any length of header, in one call.
    """
    rest = memoryview(body)
    for _ in range(_MAX_MEMBERS):
        member = zlib.decompressobj(_GZIP_FORMAT)
        while not member.eof:
            data = rest[:_INPUT_BYTES]
            try:
                piece = member.decompress(data, _OUTPUT_BYTES)
            except zlib.error as error:
                raise _invalid(str(error).rpartition(": ")[2]) from None
            if not (data or piece):
                raise _invalid("it is cut short")
            unread = member.unused_data if member.eof else member.unconsumed_tail
            rest = rest[len(data) - len(unread) :]
            yield piece
        if not rest:
            return
    raise _invalid(f"it has more than {_MAX_MEMBERS} members")


def _invalid(why: str) -> ApiError:
    return ApiError(400, f"The request body cannot be decompressed as gzip: {why}.")
