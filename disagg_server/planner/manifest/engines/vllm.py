"""vLLM. It has no expert size: with expert parallelism on, the experts span TP times DP."""

from itertools import pairwise

from disagg_server.planner.manifest.engines.base import MODEL, SERVED_NAME, Engine, Shape
from disagg_server.planner.manifest.flags import Flag
from disagg_server.planner.manifest.values import Parallelism, Phase

TP = Flag("--tensor-parallel-size", "-tp", "--tp")
DP = Flag("--data-parallel-size", "-dp", "--dp")
PP = Flag("--pipeline-parallel-size", "-pp")
PREFILL_CP = Flag("--prefill-context-parallel-size", "-pcp")
DECODE_CP = Flag("--decode-context-parallel-size", "-dcp")
NODES = Flag("--nnodes")
DP_LOCAL = Flag("--data-parallel-size-local", "-dpl")
DP_START_RANK = Flag("--data-parallel-start-rank", "-dpr")
DP_RANK = Flag("--data-parallel-rank", "-dpn")
HYBRID_LB = Flag("--data-parallel-hybrid-lb", "-dph", switch=True)
EXTERNAL_LB = Flag("--data-parallel-external-lb", "-dpe", switch=True)
EP = Flag("--enable-expert-parallel", "-ep", switch=True)
NO_EP = Flag("--no-enable-expert-parallel", switch=True)
ELASTIC_EP = Flag("--enable-elastic-ep", switch=True)
EPLB = Flag("--enable-eplb", switch=True)
NO_EPLB = Flag("--no-enable-eplb", switch=True)
EPLB_CONFIG = Flag("--eplb-config")
REDUNDANT = Flag("--num-redundant-experts", "--eplb-config.num-redundant-experts")
CACHE = Flag("--enable-prefix-caching", switch=True)
NO_CACHE = Flag("--no-enable-prefix-caching", switch=True)
IS_PREFILL = Flag("--is-prefill-worker", switch=True)
IS_DECODE = Flag("--is-decode-worker", switch=True)
MULTIMODAL = Flag("--multimodal-worker", switch=True)
MULTIMODAL_DECODE = Flag("--multimodal-decode-worker", switch=True)


class Vllm(Engine):
    """A command that starts a vLLM worker."""

    FLAGS = (
        *(TP, DP, PP, PREFILL_CP, DECODE_CP, NODES),
        *(DP_LOCAL, DP_START_RANK, DP_RANK, HYBRID_LB, EXTERNAL_LB),
        *(EP, NO_EP, ELASTIC_EP, EPLB, NO_EPLB, EPLB_CONFIG, REDUNDANT),
        *(CACHE, NO_CACHE, IS_PREFILL, IS_DECODE, MULTIMODAL, MULTIMODAL_DECODE),
    )
    CONFIG = Flag("--config")
    VARIABLE_PREFIX = "DYN_VLLM_"
    KV_LINES = (
        r"KV cache size: (\d[\d,]*) tokens",
        # A fallback, because vLLM rounds the factor in this log line.
        r"Maximum concurrency for (\d[\d,]*) tokens per request: (\d+(?:\.\d+)?)x",
    )

    def mode(self) -> str | None:
        switches = {IS_PREFILL: "prefill", IS_DECODE: "decode", MULTIMODAL_DECODE: "decode"}
        return next((mode for each, mode in switches.items() if self.is_on(each)), super().mode())

    def model(self) -> str | None:
        if self.is_set(SERVED_NAME) or self.is_set(MODEL):
            return super().model()
        # `vllm serve MODEL`
        for word, following in pairwise(self.flags.command().arguments):
            if word.text == "serve" and not following.text.startswith("-"):
                return following.value
        return None

    def shape(self) -> Shape:
        other = self.count(PP) * self.count(PREFILL_CP)
        return Shape(self.count(TP), self.count(DP), other, self.is_on(EP, NO_EP))

    def aggregate(self, phase: Phase, moe: bool) -> None:
        if self.flags.uses(MULTIMODAL_DECODE):
            self.flags.add(MULTIMODAL)
        self.flags.remove(IS_PREFILL, IS_DECODE, MULTIMODAL_DECODE)
        self.drop_mode("agg")
        on, off = (NO_CACHE, CACHE) if phase == "prefill" else (CACHE, NO_CACHE)
        self.flags.remove(off)
        self.flags.add(on)

    def size(self, parallelism: Parallelism, nodes: int) -> None:
        kind, gpus = parallelism.kind, parallelism.gpus
        tp, dp = (1, gpus) if kind == "dep" else (gpus, 1)
        self._set_size(TP, tp, nodes)
        if kind == "tp":
            self.reset(DP)
            self._switch_off(EP, NO_EP)
        else:
            self._set_size(DP, dp, nodes)
            self.flags.remove(NO_EP)
            self.flags.add(EP)
        self.reset(PP)
        if self.is_set(PREFILL_CP):
            self.reset(PREFILL_CP)
        decode_cp = self.setting(DECODE_CP) or ""
        if decode_cp.isdecimal() and tp % max(int(decode_cp), 1):
            self.reset(DECODE_CP)
        self.flags.update(NODES, nodes)

        if dp == 1 or nodes == 1:
            self.flags.remove(HYBRID_LB, EXTERNAL_LB, DP_LOCAL, DP_START_RANK, DP_RANK)
        elif self.is_on(HYBRID_LB) or self.is_set(DP_LOCAL):
            self.flags.set(DP_LOCAL, gpus // nodes)
        if kind == "tp" or gpus == 1:
            # vLLM refuses to balance experts that are not spread.
            self._switch_off(EPLB, NO_EPLB)
            self.flags.remove(EPLB_CONFIG, REDUNDANT, ELASTIC_EP)

    def _set_size(self, flag: Flag, size: int, nodes: int) -> None:
        # To launch across nodes, Dynamo's operator looks for the long name with its value apart.
        if nodes > 1 and any(use.arguments[0].text != str(flag) for use in self.flags.uses(flag)):
            self.flags.remove(flag)
        self.flags.set(flag, size)

    def _switch_off(self, switch: Flag, off: Flag) -> None:
        self.flags.remove(switch)
        if self.configured(switch):
            self.flags.add(off)
