"""Tenants whose key is their name."""

from tests.support.harness import path_of
from tests.support.wire import request

OPERATOR = "operator"


def tenants(**settings):
    return {"tenants": {name: {"api_keys": [name], **each} for name, each in settings.items()}}


def key(name):
    return {"authorization": f"Bearer {name}"}


def keyed(body, name, *lines):
    """The request as bytes, for a client that leaves or that times what it sends."""
    return request(body, f"authorization: Bearer {name}", *lines, path=path_of(body))


A, B = key("a"), key("b")
