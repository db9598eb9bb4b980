"""`proxy.shared_state`: the URL of the Valkey or Redis server through which replicas cooperate."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import AfterValidator, PlainSerializer, SecretStr

from disagg_server.common.config.fields import Secret
from disagg_server.common.config.urls import join_url, normalise_host

_SCHEMES = {"redis": "redis", "valkey": "redis", "rediss": "rediss", "valkeys": "rediss"}
_DEFAULT_PORT = 6379
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")  # as redis-py's URLs name them


class StoreAddress(NamedTuple):
    """The parts of the URL."""

    tls: bool
    host: str
    port: int
    database: int
    user: str | None
    password: SecretStr | None
    tls_files: dict[str, str]

    def __str__(self) -> str:
        """Without the user and the password, so that it can be shown."""
        url = join_url("rediss" if self.tls else "redis", self.host, self.port)
        return f"{url}/{self.database}" if self.database else url


def store_address(url: SecretStr) -> StoreAddress:
    """Raises `ValueError`, which quotes no part of the URL: any of it may be a password."""
    scheme, _, rest = url.get_secret_value().strip().partition("://")
    if scheme.lower() not in _SCHEMES:
        raise ValueError("must start with redis://, or with rediss:// for TLS")
    tls = _SCHEMES[scheme.lower()] == "rediss"
    # Split at the last @, so that a password from a variable may hold / ? # and @ unencoded.
    login, _, rest = rest.rpartition("@")
    user, has_colon, password = login.partition(":")
    if login and not has_colon:
        raise ValueError("needs a colon before its password, as in redis://:PASSWORD@host:6379")
    try:
        parts = urlsplit(f"//{rest}")
        host, port = normalise_host(parts.hostname or ""), parts.port
    except ValueError:
        raise ValueError("must name one host and its port, as in redis://host:6379") from None
    if not re.fullmatch(r"(/\d{0,5})?", parts.path, re.ASCII):
        raise ValueError("may have only a database's number as its path, as in redis://host:6379/0")
    files = dict(parse_qsl(parts.query, keep_blank_values=True))
    if files.keys() - set(_TLS_FILES) or (files and not tls):
        raise ValueError(f"may have a query only with rediss://, and only {', '.join(_TLS_FILES)}")
    for name, path in files.items():
        if not Path(path).is_file():
            raise ValueError(f"has {name}, which must be the path of a file that exists")
    secret = SecretStr(unquote(password)) if password else None
    database = int(parts.path[1:] or 0)
    return StoreAddress(
        tls, host, port or _DEFAULT_PORT, database, unquote(user) or None, secret, files
    )


def _is_store_url(url: SecretStr) -> SecretStr:
    store_address(url)
    return url


def _is_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,128}", prefix, re.ASCII):
        raise ValueError("must be up to 128 letters, digits, dots, colons, hyphens and underscores")
    return prefix


StoreUrl = Annotated[
    Secret,
    AfterValidator(_is_store_url),
    PlainSerializer(lambda url: str(store_address(url)), when_used="json"),
]
StorePrefix = Annotated[str, AfterValidator(_is_prefix)]
