"""A section's `urls`. Each entry is an address, or a mapping of `url` and the worker's labels."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from disagg_server.common.config.fields import Block, Port, Revision, Url
from disagg_server.common.config.urls import normalise_url
from disagg_server.common.core.labels import DEFAULT_REVISION, Labels


class ListedWorker(Block):
    """One entry of `urls`."""

    url: Url
    revision: Revision = DEFAULT_REVISION
    bootstrap_port: Port | None = None

    @property
    def labels(self) -> Labels:
        return Labels(self.revision, self.bootstrap_port or 0)


def _as_entry(value: object) -> object:
    # Any other mapping is `host: port`, typed with a space, and gets that error.
    if isinstance(value, dict) and not ListedWorker.model_fields.keys().isdisjoint(value):
        return value
    return {"url": normalise_url(value)}


def _as_list(value: object) -> object:
    is_one = isinstance(value, str) or (isinstance(value, dict) and "url" in value)
    return [value] if is_one else value


def _distinct(workers: tuple[ListedWorker, ...]) -> tuple[ListedWorker, ...]:
    seen: set[str] = set()
    for worker in workers:
        if worker.url in seen:
            raise ValueError(f"lists {worker.url} twice. Remove one, or correct its port")
        seen.add(worker.url)
    return workers


WorkerList = Annotated[
    tuple[Annotated[ListedWorker, BeforeValidator(_as_entry)], ...],
    BeforeValidator(_as_list),
    AfterValidator(_distinct),
]
