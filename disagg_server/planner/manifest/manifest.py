"""A manifest as an immutable value: every edit returns another."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Self

from disagg_server.planner.manifest.values import BackendName, Info, Parallelism, Phase


@dataclass(frozen=True)
class Manifest:
    """`Manifest(text)` or `Manifest.load(path)`. Write `.text` with `newline=""`, or `save` it."""

    text: str
    _: KW_ONLY
    backend: BackendName | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backend: BackendName | None = None) -> Self:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        raise NotImplementedError

    def info(self) -> Info:
        raise NotImplementedError

    def with_parallelism(
        self,
        parallelism: Parallelism,
        *,
        role: Phase | None = None,
        gpus_per_node: int | None = None,
    ) -> Self:
        raise NotImplementedError

    def with_replicas(self, replicas: int, *, role: Phase | None = None) -> Self:
        raise NotImplementedError
