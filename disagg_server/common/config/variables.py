"""`${NAME}` and `${file:PATH}` in a value, which keep secrets out of the config file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disagg_server.common.config.document import read_text
from disagg_server.common.config.errors import ConfigError, key_path

_REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>[^}]*)\}")


def expand(value: Any, environ: Mapping[str, str], *where: object) -> Any:
    """A copy of `value`, which the file has under the keys `where`, with variables filled in."""

    def look_up(reference: re.Match[str]) -> str:
        name = reference["name"]
        if name is None:
            return "${"
        if name.startswith("file:"):
            return _content(name.removeprefix("file:").strip(), key_path(*where))
        if not name.isidentifier():
            raise ConfigError(
                f"{key_path(*where)}: a variable is written ${{NAME}}, with no default. "
                "A file is ${file:PATH}. For the characters themselves, write $${."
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


def _content(path: str, key: str) -> str:
    """The file's lines, without blank ones and comments."""
    try:
        lines = map(str.strip, read_text(Path(path)).split("\n"))
    except ConfigError as error:
        raise ConfigError(f"{key}: {path}: {error}") from None
    if content := "\n".join(line for line in lines if line and not line.startswith("#")):
        return content
    raise ConfigError(f"{key}: {path} is empty, or has only comments. Fill it, or remove this key.")
