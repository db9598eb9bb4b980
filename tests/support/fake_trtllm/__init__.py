"""A strict stand-in for `tensorrt_llm`, and for the little of `torch` that goes with it.

It has the real classes' names and fields, and raises for any other. It computes nothing.

    fake = Fake(tmp_path)
    env = os.environ | fake.env             # for a subprocess
    with fake.installed(): ...              # or for this process
    fake.script(tokens=[5, 6, EOS])         # for the requests from now on
    fake.calls("generate")[-1]["sampling_params"]["temperature"]

`calls(name)` is what it received, as JSON, with bytes in hex and tensors as lists:

    LLM        the keyword arguments
    generate   inputs, sampling_params, lora_request, streaming, disaggregated_params, cache_salt
    abort      request_id
    shutdown
    set_device rank, gpu, mpi (whether MPI had been imported)
    serve      flags (as its command parsed them), yaml, argv, gpus (CUDA_VISIBLE_DEVICES)

`script(...)` replaces the last script. All of its keys are optional:

    tokens     the answer; by default 100, 101 and so on. Beam `b` adds `b` to each. EOS, stop
               tokens and max_tokens end it as they do in TensorRT-LLM
    step       tokens in each streamed result
    hold_after stop there until the request is aborted
    error      fail with this message, after `error_after` tokens
    finish_reason, omit_eos, cached_tokens, healthy
    events, stats   lists that are handed out once
    exit       its HTTP server returns as soon as it has bound its port
    gpus, vision, old   read at the start. `old` lacks the later flags and fields

The tokenizer has one token for each byte. As in the real one, guides and LoRA must be
turned on: `ALL_FEATURES` is a worker config that does so. `BEAM_SEARCH` makes an engine that takes
only requests for three beams. Images need `script(vision=True)`.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

SITE = Path(__file__).with_name("site")
EOS = 2
VOCAB_SIZE = 300
ALL_FEATURES = {
    "guided_decoding_backend": "xgrammar",
    "lora_config": {"lora_dir": [str(SITE)], "max_lora_rank": 8},
    "cache_transceiver_config": {"backend": "DEFAULT"},
}
BEAM_SEARCH = {"max_beam_width": 3}
# These import the fake, so they must be forgotten with it.
_IMPORTERS = [
    f"disagg_server.worker.engines.trtllm.{m}" for m in ("adapter", "handoffs", "inputs", "outputs")
]


class Fake:
    def __init__(self, folder):
        self.folder = Path(folder) / "fake-trtllm"
        self.folder.mkdir()
        self.env = {"PYTHONPATH": str(SITE), "FAKE_TRTLLM": str(self.folder)}

    def script(self, **script):
        partial = self.folder / "script.tmp"
        partial.write_text(json.dumps(script))
        partial.replace(self.folder / "script.json")

    def calls(self, name):
        path = self.folder / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @contextmanager
    def installed(self):
        real = _unload()  # the torch engine's tests may have imported the real torch
        with (
            patch.dict(os.environ, FAKE_TRTLLM=str(self.folder)),
            patch.object(sys, "path", [str(SITE), *sys.path]),
        ):
            try:
                yield self
            finally:
                _unload()
                sys.modules.update(real)


def _unload():
    packages = ("tensorrt_llm", "torch")
    names = [n for n in sys.modules if n.partition(".")[0] in packages or n in _IMPORTERS]
    return {name: sys.modules.pop(name) for name in names}
