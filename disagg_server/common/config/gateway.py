"""The settings for a proxy that stands behind a gateway, or that a browser calls."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from disagg_server.common.config.fields import as_list

# By what a header that may never pass would do, a pattern for its name.
_NEVER_PASSED = {
    "carries a key": r".*(authorization|api-?key|cookie).*|.*-(auth|token|secret)",
    "steers a hand-off, a rank or a priority": (
        r"x-(override|prefiller|encoder)-.*|.*(bootstrap|disagg|kv-transfer|priority).*"
        r"|.*-(rank|peer)"
    ),
    "belongs to one connection, or is the proxy's to set": (
        r"(content|accept|access-control|proxy|x-ratelimit|x-trtllm)-.*|(x-)?request-id|host|date"
        r"|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|location|vary"
        r"|cache-control|x-accel-buffering|retry-after|server-timing|traceparent|tracestate"
    ),
}
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ValueError("must be one header's name, such as x-team, with no wildcard")
    return name.lower()


def _may_pass(name: str) -> str:
    for reason, pattern in _NEVER_PASSED.items():
        if re.fullmatch(pattern, name.replace("_", "-")):  # some servers take the two for one
            raise ValueError(f"is {name}, which never passes: it {reason}. Remove it")
    return name


def _origin(text: str) -> str:
    """As a browser sends it."""
    if text == "*":
        return text
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.:\[\]-]+)/?", text.lower(), re.ASCII)
    if found is None:
        raise ValueError("must be * or a scheme and a host, such as https://chat.example.com")
    return f"{found[1]}://{found[2].removesuffix(_DEFAULT_PORTS.get(found[1], ''))}"


def _root_path(text: str) -> str:
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
        raise ValueError("must be a path such as /llm")
    if path == "/v1":
        raise ValueError("is what comes before /v1, which the routes have already. Remove it")
    return path


HeaderName = Annotated[str, AfterValidator(_header_name)]
PassedHeaders = Annotated[
    tuple[Annotated[HeaderName, AfterValidator(_may_pass)], ...], BeforeValidator(as_list)
]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(as_list)]
RootPath = Annotated[str, AfterValidator(_root_path)]
