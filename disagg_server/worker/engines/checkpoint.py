"""The files of a Hugging Face checkpoint, from a folder, the cache or the Hub."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.files import (
    TOKENIZER,
    TOKENIZER_FILES,
    cached_folder,
    fetch_file,
    hub_errors,
    local_folder,
    read_json,
)

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class _Eos(Struct):
    eos_token_id: int | list[int] | None = None


class _Index(Struct):
    weight_map: dict[str, str]


def eos_token_ids(folder: Path) -> frozenset[int]:
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        eos = read_json(path, _Eos).eos_token_id if path.is_file() else None
        ids.update([eos] if isinstance(eos, int) else eos or [])
    return frozenset(ids)


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    return sorted(set(read_json(folder / WEIGHTS_INDEX, _Index).weight_map.values()))


def fetch_checkpoint(
    name_or_folder: str,
    check: Callable[[Path], object],
    *,
    needs_tokenizer: bool,
    needs_weights: bool = True,
) -> Path:
    """The folder of a checkpoint. One that is cached needs no network.

    `check` raises StartupError for a folder whose config.json the engine cannot run.
    """

    def missing(folder: Path) -> list[str]:
        needed = [CONFIG, *([TOKENIZER] if needs_tokenizer else [])]
        needed += weight_files(folder) if needs_weights else []
        return [name for name in needed if not (folder / name).is_file()]

    folder = local_folder(name_or_folder)
    if folder is None:
        advice = "give a folder, or use `--engine sim`"
        with hub_errors(f"the model {name_or_folder}", offline_advice=advice):
            folder = cached_folder(name_or_folder, CONFIG)
            if folder is None or missing(folder):
                folder = _download(name_or_folder, check, needs_weights)
    if (folder / CONFIG).is_file():
        check(folder)
    if lacking := missing(folder):
        raise StartupError(f"{name_or_folder} has no {', '.join(lacking)}, which a model needs.")
    return folder


def _download(name: str, check: Callable[[Path], object], needs_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    log.info("Downloading %s", name)
    folder = Path(hf_hub_download(name, CONFIG)).parent
    check(folder)  # refuse a model that we cannot run before fetching gigabytes of it
    for filename in ("generation_config.json", *TOKENIZER_FILES):
        fetch_file(name, filename, folder)
    if not needs_weights:
        return folder
    # Weights come last, so that having them means having the optional files too.
    if not fetch_file(name, WEIGHTS, folder) and fetch_file(name, WEIGHTS_INDEX, folder):
        for shard in weight_files(folder):
            fetch_file(name, shard, folder)
    return folder
