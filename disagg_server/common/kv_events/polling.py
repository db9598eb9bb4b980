"""Asking a worker over httpx, and the ways in which its answer can fail."""

from contextlib import AbstractAsyncContextManager

import httpx

# What msgspec raises for bytes that are not what we asked it to decode.
MALFORMED = (ValueError, RecursionError)
# httpx lets some TLS errors through as they are.
UNANSWERED = (httpx.HTTPError, OSError)


def ask(
    http: httpx.AsyncClient, method: str, url: str, seconds: float
) -> AbstractAsyncContextManager[httpx.Response]:
    # httpx's cost for a request is quadratic in its idle connections, so we keep none alive.
    # TLS connections are the exception, because a new handshake costs even more.
    headers = {} if url.startswith("https:") else {"Connection": "close"}
    timeout = httpx.Timeout(seconds, connect=http.timeout.connect)
    return http.stream(method, url, headers=headers, timeout=timeout)
