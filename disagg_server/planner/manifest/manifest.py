"""A manifest as an immutable value: every edit returns another."""

import copy
import os
from pathlib import Path
from typing import Self

from disagg_server.planner.manifest import edits, facts, files
from disagg_server.planner.manifest.deployment import Deployment
from disagg_server.planner.manifest.values import (
    BackendName,
    Info,
    Kind,
    ManifestError,
    Parallelism,
    Phase,
    check_count,
)


class Manifest:
    """The text of a YAML file that holds a DynamoGraphDeployment.

    `backend` is detected if it is not given. `deployment` names one, where there are several.
    Every method raises `ManifestError` for what it cannot do.
    """

    __slots__ = ("_backend", "_encoding", "_name", "_text")

    def __init__(
        self, text: str, *, backend: BackendName | None = None, deployment: str | None = None
    ) -> None:
        found = Deployment(text, backend, deployment)
        self._text, self._backend, self._name = text, found.backend, found.name
        self._encoding = "utf-8"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: BackendName | None = None,
        deployment: str | None = None,
    ) -> Self:
        text, encoding = files.read(Path(path))
        try:
            manifest = cls(text, backend=backend, deployment=deployment)
        except ManifestError as error:
            raise ManifestError(f"{path}: {error}") from None
        manifest._encoding = encoding
        return manifest

    @property
    def text(self) -> str:
        return self._text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it with the encoding and line ends that it had. A failure leaves the old file."""
        files.write(Path(path), self._text.encode(self._encoding))

    def info(self) -> Info:
        return facts.info(self._open())

    def kv_capacity(self, log: str, *, role: Phase | None = None) -> int:
        """The tokens that one worker's KV caches hold, from the text of its log."""
        return facts.kv_capacity(self._open(), log, role)

    def candidates(
        self, min_gpus: int, max_gpus: int, *, moe: bool = False
    ) -> tuple[Parallelism, ...]:
        """The sizes worth profiling: powers of two, as TP or, for `moe`, as TEP and DEP."""
        check_count("The smallest size", min_gpus)
        check_count("The largest size", max_gpus)
        sizes = [2**power for power in range(max_gpus.bit_length()) if 2**power >= min_gpus]
        if not sizes:
            raise ManifestError(f"There is no power of two from {min_gpus} to {max_gpus}.")
        kinds: list[Kind] = ["tep", "dep"] if moe else ["tp"]
        # Dynamo's profiler tries plain TP for this family's mixtures of experts too.
        if moe and "qwen3" in (facts.model(self._open()) or "").lower():
            kinds.insert(0, "tp")
        return tuple(Parallelism(kind, gpus) for gpus in sizes for kind in kinds)

    def for_profiling(
        self,
        phase: Phase,
        parallelism: Parallelism | None = None,
        *,
        moe: bool = False,
        gpus_per_node: int | None = None,
    ) -> Self:
        """An aggregated deployment under a new name, with one worker set up to measure `phase`."""
        if phase not in ("prefill", "decode"):
            raise ManifestError(f"The phase must be prefill or decode, not {phase!r}.")
        deployment = self._open()
        is_moe = moe or (parallelism is not None and parallelism.kind != "tp")
        edits.aggregate(deployment, phase, is_moe, parallelism, gpus_per_node)
        edits.name_by_content(deployment)
        return self._edited(deployment)

    def with_parallelism(
        self,
        parallelism: Parallelism,
        *,
        role: Phase | None = None,
        gpus_per_node: int | None = None,
    ) -> Self:
        """Set the flags, GPUs and nodes of a role's workers, or with no role, of all workers."""
        deployment = self._open()
        edits.size(deployment, parallelism, role, gpus_per_node)
        return self._edited(deployment)

    def with_replicas(self, replicas: int, *, role: Phase | None = None) -> Self:
        """The role may be left out where there is only one worker."""
        deployment = self._open()
        edits.set_replicas(deployment, replicas, role)
        return self._edited(deployment)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<Manifest {self._name} ({self._backend})>"

    def _identity(self) -> tuple[str, str, str]:
        return self._text, self._backend, self._name

    def _open(self) -> Deployment:
        return Deployment(self._text, self._backend, self._name)

    def _edited(self, deployment: Deployment) -> Self:
        edited = copy.copy(self)
        edited._text, edited._name = deployment.document.text, deployment.name
        return edited
