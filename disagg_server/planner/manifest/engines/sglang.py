"""SGLang. Its tensor size counts all the GPUs, and attention DP divides that."""

from disagg_server.planner.manifest.document import Document
from disagg_server.planner.manifest.engines.base import Engine, Shape, experts_spread
from disagg_server.planner.manifest.flags import Flag
from disagg_server.planner.manifest.scalars import difference
from disagg_server.planner.manifest.values import ManifestError, Parallelism, Phase

TP = Flag("--tp", "--tp-size", "--tensor-parallel-size")
DP = Flag("--dp", "--dp-size", "--data-parallel-size")
EP = Flag("--ep-size", "--ep", "--expert-parallel-size")
PP = Flag("--pp-size", "--pipeline-parallel-size")
NODES = Flag("--nnodes")
DP_ATTENTION = Flag("--enable-dp-attention", switch=True)
# SGLang 1.0 has this flag in place of --enable-dp-attention.
ATTENTION_DP = Flag("--attn-dp-size", "--attention-data-parallel-size")
DENSE_TP = Flag("--moe-dense-tp-size")
ALL_TO_ALL = Flag("--moe-a2a-backend")
LOAD_BALANCE = Flag("--load-balance-method")
NO_CACHE = Flag("--disable-radix-cache", switch=True)
TIERED_CACHE = Flag("--enable-hierarchical-cache", switch=True)
HAND_OFF = (Flag("--disaggregation-transfer-backend"), Flag("--disaggregation-bootstrap-port"))
# SGLang refuses these without attention DP, and without spread experts.
NEED_ATTENTION_DP = (
    Flag("--enable-dp-lm-head", switch=True),
    Flag("--enable-tp-lm-head-all-to-all", switch=True),
)
NEED_EP = (
    Flag("--enable-eplb", switch=True),
    Flag("--enable-two-batch-overlap", switch=True),
    Flag("--enable-deepep-moe", switch=True),
    Flag("--enable-ep-moe", switch=True),
)


class Sglang(Engine):
    """A command that starts an SGLang worker."""

    FLAGS = (
        *(TP, DP, EP, PP, NODES, DP_ATTENTION, ATTENTION_DP, DENSE_TP, ALL_TO_ALL),
        *(LOAD_BALANCE, NO_CACHE, TIERED_CACHE, *HAND_OFF, *NEED_ATTENTION_DP, *NEED_EP),
    )
    CONFIG = Flag("--config")
    VARIABLE_PREFIX = "DYN_SGL_"
    KV_LINES = (r"max_total_num_tokens=(\d+)", r"KV Cache is allocated\..*?#tokens: ([\d,]*\d)")

    def shape(self) -> Shape:
        tp, dp = self.count(TP), self.count(DP)
        inside, beside = (dp, 1) if self.is_on(DP_ATTENTION) else (self.count(ATTENTION_DP), dp)
        spread = self._spans_experts() or experts_spread(self.count(EP), tp * beside)
        return Shape(max(tp // inside, 1), inside * beside, self.count(PP), spread)

    def aggregate(self, phase: Phase, moe: bool) -> None:
        self.drop_mode("null")
        self.flags.remove(*HAND_OFF)
        for argument in self.flags.command().arguments:
            if argument.text == "dynamo.sglang.decode_worker":  # old, and it only decodes
                change = difference(argument.text, "dynamo.sglang.worker")
                self.flags.command().rewrite(argument, change)
        if phase == "prefill":
            self._switch_off(TIERED_CACHE)  # it needs the radix cache
            self._switch_on(NO_CACHE)
        else:
            self._switch_off(NO_CACHE)
            if moe:
                # A repeated prompt has to reach the rank that has it cached.
                self.flags.set(LOAD_BALANCE, "round_robin")

    def size(self, parallelism: Parallelism, nodes: int) -> None:
        kind, gpus = parallelism.kind, parallelism.gpus
        self.flags.set(TP, gpus)
        if self.is_set(ATTENTION_DP):
            # Keep the flag even at 1: it shows that this version has no --enable-dp-attention.
            self.flags.set(ATTENTION_DP, gpus if kind == "dep" else 1)
            self.reset(DP)
        elif kind == "dep":
            self.flags.set(DP, gpus)
            self._switch_on(DP_ATTENTION)
        else:
            self.reset(DP)
            self._switch_off(DP_ATTENTION)
        if kind != "dep" or gpus == 1:
            self._switch_off(*NEED_ATTENTION_DP)
        if kind == "tp":
            self.reset(EP)
            if self._spans_experts():
                self.flags.set(ALL_TO_ALL, "none")
        else:
            self.flags.set(EP, gpus)
        if kind == "tp" or gpus == 1:
            self._switch_off(*NEED_EP)
        self.reset(PP)
        if self.setting(DENSE_TP) not in (None, "1"):
            self.flags.set(DENSE_TP, gpus)
        self.flags.update(NODES, nodes)

    def _spans_experts(self) -> bool:
        """An all-to-all backend makes the expert size the tensor size, whatever was asked."""
        return self.setting(ALL_TO_ALL) not in (None, "none")

    def _switch_on(self, switch: Flag) -> None:
        if not self.is_on(switch):
            self.flags.add(switch)

    def _switch_off(self, *switches: Flag) -> None:
        """No flag undoes a switch, so one that the config file turns on is turned off there."""
        for switch in switches:
            self.flags.remove(switch)
            if not self.configured(switch):
                continue
            key, place = str(self.config_key(switch)), self.config_place()
            if place is None:
                raise ManifestError(f"{key} has to go from the config that the script writes.")
            config = Document(self.container.document.get(place))
            config.set((0, key), False)
            self.container.document.set(place, config.text)
