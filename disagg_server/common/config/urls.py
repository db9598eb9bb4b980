"""Normalising worker addresses to `scheme://host:port`, with any path prefix after it."""

import ipaddress
import re
from urllib.parse import urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
# A path that ends like this is an API's base URL or a route, and not a gateway's prefix.
_ROUTE = re.compile(r"/(v1(/models|/completions|/chat/completions)?|health|generate)$")
_PREFIX = re.compile(r"(/(?!\.\.?(/|$))[\w.~%:+=,-]+)*", re.ASCII)


def normalise_host(host: str) -> str:
    """A host name or IP address, in lower case and without brackets."""
    bare = host.strip().removeprefix("[").removesuffix("]")
    try:
        return str(ipaddress.ip_address(bare))
    except ValueError:
        if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", bare, re.ASCII):
            raise ValueError(
                "must be a host name or an IP address, such as localhost, with no scheme or port"
            ) from None
    return bare.lower()


def normalise_url(url: object) -> str:
    if isinstance(url, dict):
        raise ValueError("must be host:port, with no space after the colon")
    if not isinstance(url, str):
        raise ValueError("must be host:port, such as localhost:8001")
    url = url.strip()
    # These two errors do not quote the url, because it may hold a secret.
    if "@" in url:
        raise ValueError("holds a user name or password. Write only host:port")
    if "?" in url or "#" in url:
        raise ValueError("holds a query or fragment. Write only host:port")

    has_scheme = "://" in url
    try:
        parts = urlsplit(url if has_scheme else f"http://{url}")
        host, port = normalise_host(parts.hostname or ""), parts.port
    except ValueError:
        if "[" not in url and url.rpartition("://")[2].count(":") > 1:
            fix = 'Put an IPv6 address in brackets and quotes: "[::1]:8001"'
        else:
            fix = "Write one host and a port from 1 to 65535, such as localhost:8001"
        raise ValueError(f"{url!r} is not an address. {fix}") from None

    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError(f"{url!r} has the scheme {parts.scheme}. Use http, https or none")
    if port == 0 or (port is None and not has_scheme):
        raise ValueError(f"{url!r} needs a port from 1 to 65535, as in localhost:8001")
    normal = join_url(parts.scheme, host, port or DEFAULT_PORTS[parts.scheme])
    path = parts.path.rstrip("/")
    if route := _ROUTE.search(path):
        fixed = normal + path[: route.start()]
        raise ValueError(f"{url!r} has a path, but the proxy adds the route itself. Write {fixed}")
    if not _PREFIX.fullmatch(path):
        raise ValueError(f"{url!r} has a path that is not valid. Percent-encode its characters")
    return normal + path


def join_url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
