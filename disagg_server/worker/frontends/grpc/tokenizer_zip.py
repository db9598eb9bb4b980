"""A tokenizer's files as one flat zip, for a gateway that has no copy of them."""

import io
import zipfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from disagg_server.common.tokenizer.files import TOKENIZER, TOKENIZER_FILES, cached_folder

_OF_TOKENIZER = (*TOKENIZER_FILES, "special_tokens_map.json")
_OF_MODEL = ("config.json", "generation_config.json")  # these hold the model's EOS ids


def tokenizer_zip(model: str, tokenizer: str) -> bytes | None:
    """The zip, or None without a `tokenizer.json`. Each argument is a folder or a cached Hub name.

    This reads files, so call it in a thread.
    """
    files = _files(tokenizer, TOKENIZER, _OF_TOKENIZER)
    if not files:
        return None
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in files + _files(model, "config.json", _OF_MODEL):
            # Leave out the file's date, so that every worker of a model gives the same checksum.
            entry = zipfile.ZipInfo(file.name)
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return packed.getvalue()


def _files(source: str, needed: str, names: Sequence[str]) -> list[Path]:
    folder: Path | None = Path(source).expanduser()
    if folder and not folder.is_dir():
        folder = cached_folder(source, needed) if find_spec("huggingface_hub") else None
    if folder is None or not (folder / needed).is_file():
        return []
    return [folder / name for name in names if (folder / name).is_file()]
