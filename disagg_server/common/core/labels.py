"""What an operator can say about a worker, beside its address and role."""

import re
from datetime import date
from typing import NamedTuple

DEFAULT_REVISION = "default"


class Labels(NamedTuple):
    """The facts about a worker that it does not report itself."""

    revision: str = DEFAULT_REVISION  # hand-offs and resumed streams stay within one
    bootstrap_port: int = 0  # of vLLM's Mooncake connector. 0 means its default


NO_LABELS = Labels()


def revision_name(name: object) -> str:
    """Raises `ValueError`. A number or a date will do, since YAML reads some names as those."""
    if isinstance(name, float):
        raise ValueError("must be in quotes, since YAML reads 1.1 and 1.10 as the same number")
    if type(name) not in (str, int, date) or not re.fullmatch(
        r"[\w.+-]{1,63}", str(name), re.ASCII
    ):
        raise ValueError("must be up to 63 letters, digits, dots, hyphens and underscores")
    return str(name)
