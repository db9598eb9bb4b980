"""What goes into the API and comes out of it."""

from dataclasses import dataclass
from typing import Literal

from disagg_server.common.core.errors import StartupError

BackendName = Literal["vllm", "sglang", "trtllm"]
Phase = Literal["prefill", "decode"]
Role = Literal["prefill", "decode", "aggregated"]
Kind = Literal["tp", "tep", "dep"]


class ManifestError(StartupError):
    """A manifest or a log cannot be read, or an edit cannot be made. The message says why."""


@dataclass(frozen=True)
class Parallelism:
    """How one worker spreads the model over its GPUs.

    `tp` is tensor parallelism. For a mixture of experts, `tep` and `dep` spread the experts too,
    with tensor-parallel and with data-parallel attention.
    """

    kind: Kind
    gpus: int

    def __post_init__(self) -> None:
        if self.kind not in ("tp", "tep", "dep"):
            raise ManifestError(f"The parallelism must be tp, tep or dep, not {self.kind!r}.")
        check_count("The number of GPUs", self.gpus)

    def __str__(self) -> str:
        return f"{self.kind}{self.gpus}"


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One of a deployment's workers. None stands for what the file does not say."""

    name: str
    role: Role
    replicas: int | None
    nodes: int
    gpus_per_node: int | None
    parallelism: Parallelism | None  # also None for a mix that is none of the three kinds


@dataclass(frozen=True, kw_only=True)
class Info:
    """What a deployment serves, and with what. None stands for what the file does not say."""

    name: str
    api_version: str
    backend: BackendName
    model: str | None
    port: int | None
    workers: tuple[Worker, ...]


def check_count(what: str, count: object, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise ManifestError(f"{what} must be a whole number from {least} up, not {count!r}.")
