"""Which known name was meant by another spelling of it, or by a misspelling."""

from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from typing import Any

from disagg_server.common.core.roles import ROLE_ALIASES

# In these names, "context" is not the role.
_NOT_ROLES = ("context_parallel_size", "kubeconfig_context")


def same_name(name: str, known: Collection[str]) -> str | None:
    """The known name that equals `name`, or differs only in what it calls a role."""
    if name in known:
        return name
    words = _role_words(name)
    return next((k for k in known if k not in _NOT_ROLES and _role_words(k) == words), None)


def _role_words(name: str) -> list[str]:
    return [ROLE_ALIASES.get(word, word) for word in name.split("_")]


def written_keys(block: Mapping[Any, Any], known: Collection[str]) -> dict[Any, Any]:
    """Each key of `block`, listed under its known name: `context_servers: prefill_servers`."""
    written: dict[Any, Any] = {}
    for key in block:
        name = same_name(str(key), known) or key
        if written.setdefault(name, key) != key:
            raise ValueError(
                f"has both {written[name]} and {key}, which are two names for one key. Keep one"
            )
    return written


def with_known_keys(block: Mapping[Any, Any], known: Collection[str]) -> dict[Any, Any]:
    return {name: block[key] for name, key in written_keys(block, known).items()}


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name within one or two typing errors of `word`, if there is one.

    This counts edits. A similarity ratio would take `moe_tensor_parallel_size`, a real worker
    argument, for a misspelling of `tensor_parallel_size`.
    """
    plain = word.strip().lower().replace("-", "_")
    best = min(known, key=lambda name: _edits(plain, name), default=None)
    if best is not None and _edits(plain, best) <= (1 if len(best) <= 6 else 2):
        return best
    return None


def _edits(a: str, b: str) -> int:
    shared = sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())
    return max(len(a), len(b)) - shared
