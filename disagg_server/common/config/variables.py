"""`${NAME}` in a value stands for an environment variable, so that secrets stay out of files."""

import re
from collections.abc import Mapping
from typing import Any

from disagg_server.common.config.errors import ConfigError, key_path

_REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>[^}]*)\}")


def expand(value: Any, environ: Mapping[str, str], *where: object) -> Any:
    """A copy of `value`, which the file has under the keys `where`, with variables filled in."""

    def look_up(reference: re.Match[str]) -> str:
        name = reference["name"]
        if name is None:
            return "${"
        if not name.isidentifier():
            raise ConfigError(
                f"{key_path(*where)}: a variable is written ${{NAME}}, with no default. "
                "For the characters themselves, write $${."
            )
        if not environ.get(name):
            raise ConfigError(
                f"{key_path(*where)}: the environment variable {name} is unset or empty. Set it."
            )
        return environ[name]

    if isinstance(value, str):
        return _REFERENCE.sub(look_up, value)
    if isinstance(value, dict):
        return {key: expand(item, environ, *where, key) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, environ, *where, index) for index, item in enumerate(value)]
    return value
