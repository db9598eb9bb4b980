"""Getting the files of a model that the cpu engine can run."""

import logging
from pathlib import Path

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra
from disagg_server.common.tokenizer.files import (
    TOKENIZER,
    TOKENIZER_FILES,
    cached_folder,
    fetch_file,
    hub_errors,
    local_folder,
)
from disagg_server.worker.engines.cpu.config import (
    WEIGHTS,
    WEIGHTS_INDEX,
    read_config,
    weight_files,
)

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CPU_MODULES = (
    "huggingface_hub",
    "jinja2",
    "ml_dtypes",
    "numpy",
    "safetensors",
    "threadpoolctl",
    "tokenizers",
)


def fetch_model(name_or_folder: str, *, needs_tokenizer: bool = True) -> Path:
    """The folder of a model that the cpu engine can run. One that is cached needs no network."""
    require_extra("cpu", CPU_MODULES, needed_by="the cpu engine", advice="use `--engine sim`")
    folder = local_folder(name_or_folder)
    if folder is None:
        advice = "give a folder, or use `--engine sim`"
        with hub_errors(f"the model {name_or_folder}", offline_advice=advice):
            folder = _cached(name_or_folder, needs_tokenizer) or _download(name_or_folder)
    if (folder / "config.json").is_file():
        read_config(folder)
    if missing := _missing_files(folder, needs_tokenizer):
        raise StartupError(f"{name_or_folder} has no {', '.join(missing)}, which a model needs.")
    return folder


def _missing_files(folder: Path, needs_tokenizer: bool) -> list[str]:
    needed = ("config.json", *([TOKENIZER] if needs_tokenizer else []), *weight_files(folder))
    return [name for name in needed if not (folder / name).is_file()]


def _cached(name: str, needs_tokenizer: bool) -> Path | None:
    folder = cached_folder(name, "config.json")
    return folder if folder and not _missing_files(folder, needs_tokenizer) else None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    log.info("Downloading %s", name)
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # refuse a model that we cannot run before fetching gigabytes of it
    for filename in ("generation_config.json", *TOKENIZER_FILES):
        fetch_file(name, filename, folder)
    # Weights come last, so that having them means having the optional files too.
    if not fetch_file(name, WEIGHTS, folder) and fetch_file(name, WEIGHTS_INDEX, folder):
        for shard in weight_files(folder):
            fetch_file(name, shard, folder)
    return folder
