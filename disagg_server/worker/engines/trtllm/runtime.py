"""Importing TensorRT-LLM, and turning its failures to start into one message."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra

log = logging.getLogger(__name__)


def require_trtllm() -> None:
    require_extra(
        "trtllm", ["tensorrt_llm"], needed_by="the trtllm engine", advice="use `--engine cpu`"
    )


def count_gpus() -> int:
    """Count the GPUs, or raise StartupError if there are none.

    Call this before importing TensorRT-LLM, whose error for a missing driver is less clear.
    """
    require_trtllm()
    count: int = load_module("torch").cuda.device_count()
    if not count:
        raise StartupError(
            "the trtllm engine needs an NVIDIA GPU, and this process sees none. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use `--engine cpu`."
        )
    return count


def load_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise StartupError(
            f"TensorRT-LLM is installed, but cannot be loaded: {error}. "
            "Repair it, or use `--engine cpu`."
        ) from error


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # a bad argument may raise anything, down to an assertion
        log.debug("TensorRT-LLM failed", exc_info=True)
        raise StartupError(
            f"TensorRT-LLM failed: {describe(error)}. `--log_level debug` shows where."
        ) from error


def describe(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
