"""A tokenizer by name, without its model. Importing this needs none of the extras."""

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
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer, TemplateFailed

__all__ = ["HubTokenizer", "TemplateFailed", "load_tokenizer"]

log = logging.getLogger(__name__)

MODULES = ("huggingface_hub", "jinja2", "tokenizers")


def load_tokenizer(name_or_folder: str) -> HubTokenizer:
    """Load a tokenizer, downloading it unless it is cached. This blocks."""
    require_extra("routing", MODULES, needed_by="a tokenizer")
    folder = local_folder(name_or_folder)
    if folder is None:
        with hub_errors(f"the tokenizer of {name_or_folder}", offline_advice="or give a folder"):
            folder = cached_folder(name_or_folder, TOKENIZER) or _download(name_or_folder)
    if folder is None or not (folder / TOKENIZER).is_file():
        raise StartupError(f"{name_or_folder} has no {TOKENIZER}. Check the name.")
    return HubTokenizer(folder)


def _download(name: str) -> Path | None:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    log.info("Downloading the tokenizer of %s", name)
    had_bars = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        folder = None
        for filename in TOKENIZER_FILES:
            folder = fetch_file(name, filename, folder) or folder
        return folder
    finally:
        if had_bars:
            enable_progress_bars()
