"""Where a worker listens."""

from typing import Self
from urllib.parse import urlsplit

import msgspec


class Address(msgspec.Struct, frozen=True, cache_hash=True):
    """A worker's URL, parsed once into the parts that a connection needs."""

    url: str
    host: str  # an IPv6 address has no brackets here
    port: int
    tls: bool
    authority: bytes  # for the Host header
    prefix: str = ""  # goes before every route, such as "/pool-a"

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse a normalised URL, which has both a scheme and a port."""
        parts = urlsplit(url)
        if parts.hostname is None or parts.port is None:
            raise ValueError(f"{url!r} has no host or no port")
        tls = parts.scheme == "https"
        return cls(url, parts.hostname, parts.port, tls, parts.netloc.encode("idna"), parts.path)
