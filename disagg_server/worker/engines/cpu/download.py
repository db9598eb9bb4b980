"""Getting the files of a model that the cpu engine can run."""

from pathlib import Path

from disagg_server.common.core.extras import require_extra
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL, fetch_checkpoint
from disagg_server.worker.engines.cpu.config import read_config

CPU_MODULES = (
    "huggingface_hub",
    "jinja2",
    "llguidance",
    "ml_dtypes",
    "numpy",
    "safetensors",
    "threadpoolctl",
    "tokenizers",
)


def fetch_model(name_or_folder: str = DEFAULT_MODEL, *, needs_tokenizer: bool = True) -> Path:
    """The folder of a model that the cpu engine can run. One that is cached needs no network."""
    require_extra("cpu", CPU_MODULES, needed_by="the cpu engine", advice="use `--engine sim`")
    return fetch_checkpoint(name_or_folder, read_config, needs_tokenizer=needs_tokenizer)
