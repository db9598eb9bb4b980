"""Spellings that every command accepts: hyphens or underscores, and either name of a role."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from disagg_server.common.config.spelling import same_name
from disagg_server.common.core.roles import parse_role

if TYPE_CHECKING:
    _Choice = click.Choice[str]
else:
    _Choice = click.Choice  # not generic before click 8.2


def normalize_flag(name: str) -> str:
    """click's `token_normalize_func`, which it applies to declared and to given flags."""
    return name.replace("-", "_")


class RoleChoice(_Choice):
    """A choice that takes `prefill` for `context` and `decode` for `generation`, and vice versa."""

    def __init__(self, *choices: str) -> None:
        super().__init__(choices, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        meant = same_name(normalize_flag(value.lower()), self.choices)
        return super().convert(meant or value, param, ctx)


def as_declared(args: Sequence[str], command: click.Command) -> Iterator[str]:
    """Respell `args` as `command` declares them, since TensorRT-LLM accepts no other spelling."""
    options = [param for param in command.params if isinstance(param, click.Option)]
    declared = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
    spellings = {normalize_flag(flag): flag for flag in declared}
    words = iter(args)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in declared:
            flag = spellings.get(normalize_flag(flag), flag)
        if flag not in declared or declared[flag].is_flag:
            yield flag + equals + value
        elif equals:
            yield f"{flag}={_value(flag, value)}"
        else:
            yield flag
            if (following := next(words, None)) is not None:
                yield _value(flag, following)


def _value(flag: str, value: str) -> str:
    return (parse_role(value) or value) if flag == "--server_role" else value
