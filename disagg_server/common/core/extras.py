"""Optional dependencies, and what a user is told when one is missing."""

from collections.abc import Iterable
from importlib.util import find_spec

from disagg_server.common.core.errors import StartupError


def install_line(extra: str) -> str:
    # Install by path. The package is not published, so its name on an index could be anyone's.
    return f"`pip install '.[{extra}]'` in a clone of disagg-server"


def require_extra(extra: str, modules: Iterable[str], *, needed_by: str, advice: str = "") -> None:
    """Raise StartupError unless these top-level modules are installed. Imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise StartupError(
            f"{needed_by} needs {', '.join(missing)}. Run {install_line(extra)}"
            f"{advice and ', or ' + advice}."
        )
