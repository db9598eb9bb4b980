"""Finding a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from disagg_server.core.errors import StartupError
from disagg_server.worker.cpu.config import WEIGHTS, WEIGHTS_INDEX, read_config, weight_files

logger = logging.getLogger(__name__)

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
OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def fetch_model(name_or_folder: str) -> Path:
    """The folder of a model that the cpu engine can run. One that is cached needs no network."""
    if missing := [module for module in CPU_MODULES if find_spec(module) is None]:
        raise StartupError(
            f"the cpu engine needs {', '.join(missing)}. Install it with "
            "`pip install 'disagg-server[cpu]'`, or use `--engine sim`."
        )
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        if folder.exists() or name_or_folder.startswith(("/", ".", "~")):
            raise StartupError(f"{name_or_folder} is not a folder. Give a model's folder or name.")
        with _hub_errors(name_or_folder):
            folder = _cached(name_or_folder) or _download(name_or_folder)
    if (folder / "config.json").is_file():
        read_config(folder)
    if missing := _missing_files(folder):
        raise StartupError(f"{name_or_folder} has no {', '.join(missing)}, which a model needs.")
    return folder


def _missing_files(folder: Path) -> list[str]:
    needed = ("config.json", "tokenizer.json", *weight_files(folder))
    return [name for name in needed if not (folder / name).is_file()]


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if isinstance(config, str) and not _missing_files(Path(config).parent):
        return Path(config).parent
    return None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    logger.info("Downloading %s", name)
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # refuse a model that we cannot run before fetching gigabytes of it

    def fetch(filename: str) -> bool:
        try:
            hf_hub_download(name, filename, revision=folder.name)
        except Exception as error:
            if not _is_404(error):
                raise
            return False
        return True

    for filename in ("tokenizer.json", *OPTIONAL_FILES):
        fetch(filename)
    # Weights come last, so that having them means having the optional files too.
    if not fetch(WEIGHTS) and fetch(WEIGHTS_INDEX):
        for shard in weight_files(folder):
            fetch(shard)
    return folder


def _is_404(error: BaseException) -> bool:
    # A mirror's 404 lacks the Hub's error code, and arrives as the cause of a vaguer error.
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # its HTTP client, and so its errors, change between versions
        if isinstance(error, errors.HFValidationError):
            cause = "it is neither a folder nor a name such as owner/model"
        elif isinstance(error, errors.GatedRepoError):
            cause = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError) or _is_404(error):
            cause = "the Hub has no such model. Check the name, or set HF_TOKEN if it is private"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            cause = (
                "it is not cached, and the Hub cannot be reached or refused it. "
                "Check the name and the network, give a folder, or use `--engine sim`"
            )
        else:
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise StartupError(f"cannot download the model {name}: {cause}.") from error
