"""The `trtllm-serve` command: our proxy for `disaggregated`, and TensorRT-LLM for its workers."""

import importlib
import importlib.util
import sys

from disagg_server.cli import main as ours
from disagg_server.cli.flag_names import as_declared, normalize_flag

# Imported as a module, because `trtllm-serve` on the PATH is this script.
_THEIR_CLI = "tensorrt_llm.commands.serve"
# Without this list these would be taken for the names of models.
_ONLY_THEIRS = ("mm_embedding_serve", "embeddings")
_BOTH = ("serve", "disaggregated_mpi_worker", *ours.OPTIONS)
_ONLY_OUR_FLAGS = {normalize_flag(flag) for flag in ("--engine", "--remote-prefill-endpoint")}


def main() -> None:
    args = sys.argv[1:]
    first = args[0] if args else "--help"
    if problem := ours.mistyped(first, *_ONLY_THEIRS):
        print(f"Error: {problem}", file=sys.stderr)
        sys.exit(2)
    only_ours = first in ours.COMMANDS and first not in _BOTH
    only_ours |= any(normalize_flag(arg.partition("=")[0]) in _ONLY_OUR_FLAGS for arg in args)
    if not only_ours and importlib.util.find_spec("tensorrt_llm"):
        _hand_over(first)
    elif first in _ONLY_THEIRS:
        sys.exit(f"Error: {first} is TensorRT-LLM's command. Install tensorrt_llm to use it.")
    elif first in (*ours.COMMANDS, *ours.OPTIONS):
        ours.main(args)
    else:
        ours.main(["serve", *args])


def _hand_over(first: str) -> None:
    try:
        theirs = importlib.import_module(_THEIR_CLI)
    except (ImportError, OSError) as error:
        sys.exit(
            f"Error: TensorRT-LLM is installed, but cannot be loaded: {error}. "
            "Repair it, or use `disagg-server`, which does not need it."
        )
    commands = getattr(theirs.main, "commands", {})
    if command := commands.get(first, commands.get("serve")):
        # Change sys.argv itself, because TensorRT-LLM starts its extra frontends from it.
        sys.argv[1:] = as_declared(sys.argv[1:], command)
    sys.exit(theirs.main())
