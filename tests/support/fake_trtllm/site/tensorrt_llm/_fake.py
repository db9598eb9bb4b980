"""The fake's script and its record. The real package has no such module."""

import dataclasses
import json
import os
from pathlib import Path

from torch import _script as script

__all__ = ["OLD", "record", "script"]

OLD = script().get("old", False)


def record(name, /, **values):
    with Path(os.environ["FAKE_TRTLLM"], f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(values, default=_plain) + "\n")


def _plain(value):
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "tolist"):
        return value.tolist()
    return {"mode": value.mode, "size": value.size}  # an image
