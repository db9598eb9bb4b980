"""What the backends have in common: flags, over a config file that the manifest may hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from disagg_server.planner.manifest.commands import Command
from disagg_server.planner.manifest.container import Container
from disagg_server.planner.manifest.document import Document, Where
from disagg_server.planner.manifest.flags import Flag, Flags
from disagg_server.planner.manifest.values import ManifestError, Parallelism, Phase

MODEL = Flag("--model", "--model-path")
SERVED_NAME = Flag("--served-model-name")
MODE = Flag("--disaggregation-mode")
IS_ENCODE = Flag("--multimodal-encode-worker", "--multimodal-processor", switch=True)


@dataclass(frozen=True)
class Shape:
    """How an engine is spread. Its GPUs are the product of the three sizes."""

    attention_tp: int
    attention_dp: int  # each has a KV cache of its own
    other: int  # pipeline stages, and the like
    spreads_experts: bool | None  # None if only in part

    def parallelism(self) -> Parallelism | None:
        if self.other > 1 or self.spreads_experts is None:
            return None
        if self.attention_dp == 1:
            return Parallelism("tep" if self.spreads_experts else "tp", self.attention_tp)
        is_dep = self.attention_tp == 1 and self.spreads_experts
        return Parallelism("dep", self.attention_dp) if is_dep else None


class Unknown(Exception):
    """Raised for a value that comes from a variable or a file outside the manifest."""


class Engine(ABC):
    """One command that starts an engine."""

    FLAGS: ClassVar[tuple[Flag, ...]]
    CONFIG: ClassVar[Flag]
    VARIABLE_PREFIX: ClassVar[str]
    # Patterns for the tokens in one KV cache. The first that matches counts.
    KV_LINES: ClassVar[tuple[str, ...]]
    KV_MATCH: ClassVar[int] = 0

    def __init__(self, container: Container, launch: Callable[[], Command]) -> None:
        self.container = container
        self.flags = Flags(launch, (MODEL, SERVED_NAME, MODE, IS_ENCODE, self.CONFIG, *self.FLAGS))

    @abstractmethod
    def shape(self) -> Shape:
        """Raises `Unknown`."""

    @abstractmethod
    def aggregate(self, phase: Phase, moe: bool) -> None:
        """Serve whole requests, with the prefix cache off for prefill and on for decode."""

    @abstractmethod
    def size(self, parallelism: Parallelism, nodes: int) -> None: ...

    def model(self) -> str | None:
        return self.setting(SERVED_NAME if self.is_set(SERVED_NAME) else MODEL)

    def mode(self) -> str | None:
        return "encode" if self.is_on(IS_ENCODE) else self.setting(MODE)

    def setting(self, flag: Flag) -> str | None:
        """From the command, else from the config file, else from Dynamo's variable for it."""
        if use := self.flags.last(flag):
            return use.value
        if (value := self.configured(flag)) is not None:
            return str(value)
        return self.container.variables().get(self._variable(flag))

    def is_set(self, flag: Flag) -> bool:
        return bool(self.flags.uses(flag)) or self.setting(flag) is not None

    def is_on(self, switch: Flag, off: Flag | None = None) -> bool:
        if off and self.flags.uses(off):
            return False
        return bool(self.flags.uses(switch)) or str(self.setting(switch)).lower() in ("true", "1")

    def count(self, flag: Flag) -> int:
        if not self.is_set(flag) and self.config is not None:
            return 1
        return as_count(self.setting(flag))

    def configured(self, flag: Flag) -> Any:
        key = self.config_key(flag)
        return self.config[key] if self.config and key else None

    def config_key(self, flag: Flag) -> str | None:
        keys = (key for key in self.config or () if self.flags.lookup(f"--{key}") is flag)
        return next(keys, None)

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """The engine's config file: empty if it has none, and None if it is somewhere else."""
        if not self.flags.uses(self.CONFIG) and not self._config_path():
            return {}
        path, place = self._config_path() or "", self.config_place()
        text = self.flags.command().files.get(path) if path else None
        if text is None and place:
            text = self.container.document.get(place)
        try:
            return None if text is None else Document(text).mapping((0,))
        except ManifestError as error:
            raise ManifestError(f"In {path}: {error}") from None

    def config_place(self) -> Where | None:
        path = self._config_path()
        return self.container.mounted(path) if path else None

    def reset(self, flag: Flag) -> None:
        """Bring a size back to 1: by leaving it out, unless a config file would then set it."""
        if self.config is None or self.configured(flag) not in (None, 1):
            self.flags.set(flag, 1)
        elif self.flags.value(flag) != "1":
            self.flags.remove(flag)

    def drop_mode(self, aggregated: str) -> None:
        """`aggregated` is the engine's word for it, in case a file or a variable says otherwise."""
        self.flags.remove(MODE)
        if self.setting(MODE) not in (None, aggregated):
            self.flags.set(MODE, aggregated)

    def _config_path(self) -> str | None:
        if use := self.flags.last(self.CONFIG):
            return use.value
        return self.container.variables().get(self._variable(self.CONFIG))

    def _variable(self, flag: Flag) -> str:
        return self.VARIABLE_PREFIX + str(flag)[2:].replace("-", "_").upper()


def as_count(value: object) -> int:
    if not str(value).isdecimal() or len(str(value)) > 9 or not int(str(value)):
        raise Unknown
    return int(str(value))


def experts_spread(expert_size: int, tensor_size: int) -> bool | None:
    return False if expert_size == 1 else expert_size == tensor_size or None
