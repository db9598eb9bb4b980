"""`python -m sglang.launch_server`, with stand-ins for what SGLang's CUDA wheel lacks on a CPU.

This file is run by the Python of SGLang's own environment. SGLang's child processes import it
again, so they get the same stand-ins. None is in the HTTP, scheduler or KV transfer code.
"""

import importlib.abc
import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

# SGLang imports these for images and for compiled kernels. A small text model calls none of them.
_ABSENT = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")
# The sampler's hash of seed, position and token is a compiled kernel too.
_HASH = "sglang.kernels.ops.sampling.murmur_hash"


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name == _HASH or name.startswith(_ABSENT):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def placeholder(name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            error = NotImplementedError(f"{module.__name__}.{name} is only a stand-in")
            return MagicMock(side_effect=error)

        vars(module).update(__getattr__=placeholder, __version__="0")
        if module.__name__ == _HASH:
            vars(module)["murmur_hash32"] = _noise


def _noise(seeds: Any, positions: Any, tokens: Any) -> Any:
    """32 random bits for each token, which depend only on the row's seed and position."""
    import numpy
    import torch

    rows = [
        numpy.random.default_rng(key).integers(1 << 32, size=len(tokens))
        for key in zip(seeds.tolist(), positions.tolist(), strict=True)
    ]
    return torch.from_numpy(numpy.stack(rows))


sys.meta_path.insert(0, _StandIns())

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
