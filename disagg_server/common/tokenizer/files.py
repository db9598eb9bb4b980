"""Finding a checkpoint's files: in a folder, in the Hugging Face cache, or on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from disagg_server.common.core.errors import StartupError

T = TypeVar("T")

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
# Downloaded in this order. Only the last is required, so finding it in the cache shows that the
# optional ones were tried too.
TOKENIZER_FILES = (TOKENIZER_CONFIG, CHAT_TEMPLATE, TOKENIZER)


def read_json(path: Path, type: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=type)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def local_folder(name_or_folder: str) -> Path | None:
    """The folder that this names, or None if it is a name on the Hub."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name_or_folder.startswith(("/", ".", "~")):
        raise StartupError(f"{name_or_folder} is not a folder. Give a model's folder or name.")
    return None


def cached_folder(name: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, filename)
    return Path(path).parent if isinstance(path, str) else None


def fetch_file(name: str, filename: str, beside: Path | None) -> Path | None:
    """Download a file, and return its folder, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        # A folder in the cache is named for its commit.
        path = hf_hub_download(name, filename, revision=beside.name if beside else None)
    except Exception as error:
        if isinstance(error, errors.RepositoryNotFoundError) or not _is_404(error):
            raise
        return None
    return Path(path).parent


@contextmanager
def hub_errors(what: str, *, offline_advice: str) -> Iterator[None]:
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
                f"Check the name and the network, {offline_advice}"
            )
        else:
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise StartupError(f"cannot download {what}: {cause}.") from error


def _is_404(error: BaseException) -> bool:
    # A mirror's 404 lacks the Hub's error code, and arrives as the cause of a vaguer error.
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)
