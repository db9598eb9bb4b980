"""The interface of worker discovery: a source reports all its workers on each change."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from disagg_server.common.core.labels import NO_LABELS, Labels
from disagg_server.common.core.roles import Role


class Member(NamedTuple):
    """A worker in one role, as a registry or another source reports it."""

    url: str  # as `config.urls.normalise_url` spells it
    role: Role
    # Changes when the worker restarts. For a while, its old and new ids may both be reported.
    id: str = ""
    labels: Labels = NO_LABELS


Report = Callable[[frozenset[Member]], None]


class Source(Protocol):
    """Somewhere that workers are discovered, such as etcd or Kubernetes."""

    replaces_static: bool  # from its first report on, the config's lists no longer count

    async def watch(self, report: Report) -> None:
        """Runs until cancelled. It reports nothing during an outage, so the last report stands.

        Raises `StartupError` only if it can never work, such as when a library is missing.
        """
