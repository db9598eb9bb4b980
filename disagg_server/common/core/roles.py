"""The two worker roles, and the names by which users may refer to them."""

from typing import Literal

Role = Literal["context", "generation"]
ROLES: tuple[Role, ...] = ("context", "generation")

ROLE_ALIASES: dict[str, Role] = {
    "context": "context",
    "ctx": "context",
    "prefill": "context",
    "generation": "generation",
    "gen": "generation",
    "decode": "generation",
}


def parse_role(name: str) -> Role | None:
    """The role that `name` refers to, in any letter case, or None if it names no role."""
    return ROLE_ALIASES.get(name.lower())
