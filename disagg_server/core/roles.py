"""The names by which users may refer to the two worker roles."""

from typing import Literal

ROLE_ALIASES: dict[str, Literal["context", "generation"]] = {
    "context": "context",
    "ctx": "context",
    "prefill": "context",
    "generation": "generation",
    "gen": "generation",
    "decode": "generation",
}


def parse_role(name: str) -> Literal["context", "generation"] | None:
    """The role that `name` refers to, in any letter case, or None if it names no role."""
    return ROLE_ALIASES.get(name.lower())
