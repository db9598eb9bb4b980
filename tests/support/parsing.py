"""A parsed request, for tests of code that takes one."""

from disagg_server.common.core.request import Request, client_fields, request_of


def parse_request(path: str, body: bytes) -> Request:
    return request_of(path, client_fields(body), len(body))
