"""TensorRT-LLM. Dynamo lays the engine's YAML over its own flags, and the overrides over both.

So edits go into the overrides, which also leaves alone a ConfigMap that others may be using.
"""

import json
from typing import Any

from disagg_server.planner.manifest.container import without_variables
from disagg_server.planner.manifest.document import Document
from disagg_server.planner.manifest.engines.base import (
    Engine,
    Shape,
    Unknown,
    as_count,
    experts_spread,
)
from disagg_server.planner.manifest.flags import Flag, Use
from disagg_server.planner.manifest.nodes import typed
from disagg_server.planner.manifest.scalars import Splice, difference
from disagg_server.planner.manifest.values import ManifestError, Parallelism, Phase

OVERRIDE = Flag("--override-engine-args")
STRATEGY = Flag("--disaggregation-strategy")
GPUS_PER_NODE = Flag("--gpus-per-node")
MEMORY = Flag("--free-gpu-memory-fraction")
ATTENTION_DP = Flag("--enable-attention-dp", switch=True)
NO_ATTENTION_DP = Flag("--no-enable-attention-dp", switch=True)
SIZES = {
    "tensor_parallel_size": Flag("--tensor-parallel-size"),
    "pipeline_parallel_size": Flag("--pipeline-parallel-size"),
    "moe_expert_parallel_size": Flag("--expert-parallel-size"),
}
_DOTTED = "--trtllm."
_KV = "kv_cache_config"


class Trtllm(Engine):
    """A command that starts a TensorRT-LLM worker."""

    FLAGS = (
        OVERRIDE,
        STRATEGY,
        GPUS_PER_NODE,
        MEMORY,
        ATTENTION_DP,
        NO_ATTENTION_DP,
        *SIZES.values(),
    )
    CONFIG = Flag("--extra-engine-args")
    VARIABLE_PREFIX = "DYN_TRTLLM_"
    KV_LINES = (r"for max tokens in paged KV cache \((\d+)\)",)
    KV_MATCH = -1  # the first is from a trial run that measures free memory

    def configured(self, flag: Flag) -> Any:
        return None  # the file's keys are not flags

    def shape(self) -> Shape:
        def size(key: str) -> int:
            return as_count(1 if (value := self._effective(key)) in (None, -1) else value)

        tp, ep = size("tensor_parallel_size"), size("moe_expert_parallel_size")
        if ep == 1 and self._stated("moe_tensor_parallel_size") not in (None, -1):
            ep = max(tp // size("moe_tensor_parallel_size"), 1)
        attention_dp = self._effective("enable_attention_dp")
        if attention_dp not in (None, True, False):
            raise Unknown
        dp = tp if attention_dp else 1
        other = size("pipeline_parallel_size") * as_count(
            self._stated("context_parallel_size") or 1
        )
        return Shape(tp // dp, dp, other, experts_spread(ep, tp))

    def aggregate(self, phase: Phase, moe: bool) -> None:
        self.drop_mode("agg")
        self.flags.remove(STRATEGY)
        # Dynamo replaces this section whole, so the override has to repeat the rest of it.
        section = {}
        if not self._overrides().get(_KV):
            if fraction := self.flags.value(MEMORY):
                section["free_gpu_memory_fraction"] = typed(fraction)
            if isinstance(configured := (self.config or {}).get(_KV), dict):
                section |= configured
        for key, value in (section | {"enable_block_reuse": phase == "decode"}).items():
            self._override(value, _KV, key)
        if phase == "prefill":
            self._override(False, "disable_overlap_scheduler")
        self._override(None, "cache_transceiver_config")

    def size(self, parallelism: Parallelism, nodes: int) -> None:
        kind, gpus = parallelism.kind, parallelism.gpus
        moe_tp, moe_ep = (gpus, 1) if kind == "tp" else (1, gpus)
        wanted = {
            "tensor_parallel_size": gpus,
            "moe_expert_parallel_size": moe_ep,
            "moe_tensor_parallel_size": moe_tp,
            "enable_attention_dp": kind == "dep",
            "pipeline_parallel_size": 1,
        }
        always = ["tensor_parallel_size"]
        if kind != "tp":
            always += ["moe_expert_parallel_size", "enable_attention_dp"]
        for key, flag in SIZES.items():
            self.flags.update(flag, wanted[key])
        self.flags.remove(NO_ATTENTION_DP if kind == "dep" else ATTENTION_DP)
        self.flags.update(GPUS_PER_NODE, gpus // nodes)
        for key, value in wanted.items():
            # A file that is not in the manifest could set any of them.
            if key in always or self.config is None or self._stated(key) not in (None, value):
                self._override(value, key)
        leftovers = {"context_parallel_size": 1, "gpus_per_node": gpus // nodes}
        if kind != "dep":
            leftovers["enable_lm_head_tp_in_adp"] = False
        for key, value in leftovers.items():
            if self._stated(key) not in (None, value):
                self._override(value, key)

    def _effective(self, key: str) -> Any:
        if self.config is None and key not in self._overrides():
            raise Unknown
        return self._stated(key)

    def _stated(self, key: str) -> Any:
        for layer in (self._overrides(), self.config or {}):
            if key in layer:
                return layer[key]
        if key in SIZES and self.is_set(SIZES[key]):
            return typed(self.setting(SIZES[key]) or "unknown")
        if key == "enable_attention_dp":
            return self.is_on(ATTENTION_DP, NO_ATTENTION_DP)
        return None

    def _overrides(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for flag in self._dotted():
            key, *inner = str(flag).removeprefix(_DOTTED).split(".", 1)
            text = self.flags.value(flag) or "unknown"
            value = None if text.lower() == "none" else typed(text.lower())
            found[key] = {inner[0]: value} if inner else value
        use = self.flags.last(OVERRIDE)
        text = (use.value or self._json(use)) if use else self.setting(OVERRIDE) or "{}"
        return found | _json_object(text)

    def _dotted(self) -> list[Flag]:
        names = (each.text.partition("=")[0] for each in self.flags.command().arguments)
        return [Flag(name) for name in names if name.startswith(_DOTTED)]

    def _override(self, value: Any, *keys: str) -> None:
        """In the form that the command has, since Dynamo refuses a mix of the two."""
        if dotted := self._dotted():
            name = _DOTTED + ".".join(keys)
            if isinstance(value, dict | list):
                raise ManifestError(f"{name} cannot be written as a flag. Use {OVERRIDE}.")
            text = value if isinstance(value, str) else json.dumps(value)
            self.flags.set(Flag(name), text)
            self.flags.remove(*(flag for flag in dotted if str(flag).startswith(f"{name}.")))
            return
        use = self.flags.last(OVERRIDE)
        old = self._json(use) if use else self.setting(OVERRIDE) or "{}"
        _json_object(old)
        masked = without_variables(old)
        edited = Document(masked)
        edited.set((0, *keys), value)
        change = difference(masked, edited.text)
        if use is None or use.offset is None or use.text != old:
            self.flags.set(OVERRIDE, change.on(old))
        elif edited.text != masked:
            shifted = Splice(change.start + use.offset, change.end + use.offset, change.text)
            self.flags.command().rewrite(use.arguments[-1], shifted)

    def _json(self, use: Use) -> str:
        """As it is written, unless a variable holds all of it."""
        if not (use.text or "").startswith("$"):
            return use.text or "{}"
        if use.value is None:
            raise ManifestError(f"{OVERRIDE} is {use.text}, which the manifest does not set.")
        return use.value or "{}"


def _json_object(text: str) -> dict[str, Any]:
    try:
        found = json.loads(without_variables(text))
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{OVERRIDE} is not valid JSON ({error}): {text}") from None
    if not isinstance(found, dict):
        raise ManifestError(f"{OVERRIDE} must be a JSON object, not {text}")
    return found
