"""Takes what only the proxy should know out of a worker's error message."""

import re
from collections.abc import Callable

_HIDDEN = "[hidden]"
# A possible address: a name, an IPv4 address or a bracketed IPv6 one, and perhaps a port.
_ADDRESS = re.compile(
    r"(?<![\w.-])(?P<scheme>\w{1,12}://)?"
    r"(?P<host>\[[0-9A-Fa-f:.]+\]|\w[\w.-]*\w|\w)(?P<port>:\d{1,5}\b)?"
)
_is_ip = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}|\[.*:.*\]").fullmatch


def hide_addresses(message: str, is_worker_host: Callable[[str], bool], key: str | None) -> str:
    """A worker's other ports count too, and so does any IP address that has a port."""

    def replace(found: re.Match[str]) -> str:
        host, located = found["host"], bool(found["port"] or found["scheme"])
        if is_worker_host(host.strip("[]").lower()):
            # A bare name of letters alone may be an ordinary word, such as "decode".
            return _HIDDEN if located or not host.isalpha() else found[0]
        return _HIDDEN if found["port"] and _is_ip(host) else found[0]

    return _ADDRESS.sub(replace, message.replace(key, _HIDDEN) if key else message)
