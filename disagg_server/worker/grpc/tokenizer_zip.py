"""A tokenizer's files as one flat zip, for a gateway that has no copy of them."""

import io
import zipfile
from importlib.util import find_spec
from pathlib import Path

from disagg_server.tokenizer.files import TOKENIZER, TOKENIZER_FILES, cached_folder

# The model's own two hold its EOS ids.
FILES = (*TOKENIZER_FILES, "config.json", "generation_config.json", "special_tokens_map.json")


def tokenizer_zip(source: str) -> bytes | None:
    """Blocks. None unless that folder, or the cached model of that name, has a `tokenizer.json`."""
    folder: Path | None = Path(source).expanduser()
    if folder and not folder.is_dir():
        folder = cached_folder(source, TOKENIZER) if find_spec("huggingface_hub") else None
    if folder is None or not (folder / TOKENIZER).is_file():
        return None
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in FILES:
            if (folder / name).is_file():
                # With no date, so that every worker of a model gives the same checksum.
                entry = zipfile.ZipInfo(name)
                archive.writestr(entry, (folder / name).read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return packed.getvalue()
