"""The `trtllm-serve` command: our proxy for `disaggregated`, and TensorRT-LLM for the rest."""

import importlib
import importlib.util
import sys

from disagg_server.cli import main as ours

_THEIR_CLI = "tensorrt_llm.commands.serve"
# Without this list these would be taken for the names of models.
_ONLY_THEIRS = ("mm_embedding_serve", "embeddings")


def main() -> None:
    args = sys.argv[1:]
    first = args[0] if args else "--help"
    if first != "disaggregated" and importlib.util.find_spec("tensorrt_llm"):
        _hand_over()
    elif first in (*ours.COMMANDS, "-h", "--help", "--version"):
        ours.main(args)
    elif first in _ONLY_THEIRS:
        sys.exit(f"Error: {first} is TensorRT-LLM's command. Install tensorrt_llm to use it.")
    else:
        ours.main(["serve", *args])


def _hand_over() -> None:
    try:
        theirs = importlib.import_module(_THEIR_CLI)
    except (ImportError, OSError) as error:
        sys.exit(
            f"Error: TensorRT-LLM is installed, but cannot be loaded: {error}. "
            "Repair it, or use `disagg-server`, which does not need it."
        )
    sys.exit(theirs.main())
