"""Reading and writing a profile's file."""

import json
from pathlib import Path
from typing import Any

from disagg_server.common.config.errors import validate
from disagg_server.common.core.errors import StartupError
from disagg_server.planner import atomic
from disagg_server.planner.profile.model import FORMAT, VERSION, Profile


def read_profile(path: Path) -> Profile:
    """Errors start with the path."""
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise StartupError(f"{path}: cannot read the file: {error.strerror}") from None
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from None


def _parse(raw: bytes) -> Profile:
    try:
        data = json.loads(raw, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise StartupError(
            f"line {error.lineno}: is not JSON ({error.msg}). `profile` writes the file."
        ) from None
    except (ValueError, RecursionError):
        raise StartupError("is not JSON in UTF-8 or UTF-16. `profile` writes the file.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise StartupError(f'is not a profile: it lacks "format": "{FORMAT}".')
    version = data.get("version")
    if str(version).removesuffix(".0") != str(VERSION):
        if isinstance(version, int) and version > VERSION:
            raise StartupError(
                f"has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade disagg-server."
            )
        raise StartupError(f"version: must be {VERSION}.")
    profile = validate(Profile, data)
    if not profile.prefill and not profile.decode:
        raise StartupError("has no measurements. Run `profile` again.")
    return profile


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise StartupError(f"{key}: is set twice, to different values. Keep one.")
    return found


def write_profile(profile: Profile, path: Path) -> None:
    atomic.write_text(path, profile.model_dump_json(indent=2) + "\n")
