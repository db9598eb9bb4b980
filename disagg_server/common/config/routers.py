"""A section's `router`: a built-in policy, and the filters and scorers that a user adds to it.

Only names are checked here. `proxy.routing.plugins` imports the user's code, so that a worker can
read the same file without it.
"""

import re
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from disagg_server.common.config.fields import Block, Count, Number, Size, canonical_name
from disagg_server.common.config.spelling import near_miss

ENTRY_POINT_GROUP = "disagg_server.routing"

_is_import_path = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*").fullmatch


class RouterType(NamedTuple):
    """What a built-in policy needs from the rest of the proxy."""

    indexed: bool = False  # prompts are hashed, and matched against a prefix index
    reads_kv_events: bool = False


ROUTER_TYPES: Mapping[str, RouterType] = {
    "round_robin": RouterType(),
    "load_balancing": RouterType(),
    "kv_cache_aware": RouterType(indexed=True, reads_kv_events=True),
    "conversation": RouterType(indexed=True),
}
_DEFAULT_TYPE = "round_robin"


def installed_plugins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _plugin_name(value: object, built_in: tuple[str, ...] = ()) -> str:
    name = str(value).strip()
    if _is_import_path(name) or name in (installed := installed_plugins()):
        return name
    known = (*built_in, *installed)
    choices = f"{', '.join(known)} or " if known else ""
    meant = near_miss(name, known)
    hint = f". Did you mean {meant}?" if meant else ""
    raise ValueError(
        f"must be {choices}`module:Class`, or an entry point of the group {ENTRY_POINT_GROUP}{hint}"
    )


def router_name(value: object) -> str:
    """A built-in type in its usual spelling, or the name of a scorer. Raises `ValueError`."""
    name = str(canonical_name(value))
    return name if name in ROUTER_TYPES else _plugin_name(value, tuple(ROUTER_TYPES))


class RouterArgs(Block):
    """The arguments of every router. Their defaults belong to the routers."""

    model_config = ConfigDict(extra="ignore")

    use_tokens: bool | None = None
    tokens_per_block: Size | None = None
    max_batch_size: Size | None = None
    max_num_tokens: Size | None = None
    load_weight: Number | None = None
    load_cap: Number | None = None
    track_routed_blocks: bool | None = None
    tokenizer_dir: str | None = None
    custom_tokenizer: str | None = None
    model_path: str | None = None
    use_harmony: bool | None = None
    match_threshold: Number | None = None
    use_token_ids: bool | None = None
    hash_skip_count: Count | None = None
    max_sessions: Size | None = None


class PluginSpec(Block):
    """A user's filter or scorer. A bare name stands for `{type: name}`."""

    type: Annotated[str, BeforeValidator(lambda value: _plugin_name(value))]
    args: dict[str, Any] = Field(default={}, repr=False)  # for its constructor; may hold secrets
    weight: Annotated[Number, Field(allow_inf_nan=False)] = 1.0  # multiplies a scorer's costs

    @model_validator(mode="before")
    @classmethod
    def _read_name(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data


_Plugins = Annotated[
    tuple[PluginSpec, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value),
]


class RouterKeys(Block):
    """The keys of a `router` block, other than the arguments of the built-in policies."""

    model_config = ConfigDict(extra="ignore")

    type: Annotated[str, BeforeValidator(router_name)] = _DEFAULT_TYPE
    args: dict[str, Any] = Field(default={})  # for the scorer that `type` names
    filters: _Plugins = ()
    scorers: _Plugins = ()


class Router(Block):
    """How the workers of one role are chosen."""

    type: Annotated[str, BeforeValidator(router_name)] = _DEFAULT_TYPE
    # Only those that are set, already of the types in RouterArgs.
    args: dict[str, Any] = Field(default={})
    scorer_args: dict[str, Any] = Field(default={}, repr=False)  # if `type` names a scorer
    filters: tuple[PluginSpec, ...] = ()
    scorers: tuple[PluginSpec, ...] = ()

    @property
    def built_in_type(self) -> str:
        """A scorer in `type` decides alone, so it is added to the policy that has no costs."""
        return self.type if self.type in ROUTER_TYPES else _DEFAULT_TYPE

    @property
    def all_scorers(self) -> tuple[PluginSpec, ...]:
        """`scorers`, after the one that `type` may name."""
        if self.type in ROUTER_TYPES:
            return self.scorers
        return (PluginSpec(type=self.type, args=self.scorer_args), *self.scorers)

    @property
    def name(self) -> str:
        """The type and its scorers, as in `load_balancing+my_policies:Nearby`."""
        return "+".join([self.type, *(scorer.type for scorer in self.scorers)])

    @property
    def has_plugins(self) -> bool:
        return bool(self.filters or self.scorers) or self.type not in ROUTER_TYPES

    @property
    def indexed(self) -> bool:
        """Whether its pool has a prefix index. A plugin may look at cache hits."""
        return self.has_plugins or ROUTER_TYPES[self.type].indexed

    @property
    def reads_kv_events(self) -> bool:
        return ROUTER_TYPES[self.built_in_type].reads_kv_events
