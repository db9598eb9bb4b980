"""`LLM`, with those of its arguments that tests need."""

import itertools
from types import SimpleNamespace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tensorrt_llm._fake import OLD, record, script
from tensorrt_llm.executor.result import EOS, VOCAB_SIZE, RequestError, RequestOutput


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(_Strict):
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = 0.9
    event_buffer_max_size: int = 0
    tokens_per_block: int = 32


class DynamicBatchConfig(_Strict):
    enable_batch_size_tuning: bool
    enable_max_num_tokens_tuning: bool
    dynamic_batch_moving_average_window: int


class SchedulerConfig(_Strict):
    capacity_scheduler_policy: Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"]
    dynamic_batch_config: DynamicBatchConfig | None = None


class CacheTransceiverConfig(_Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = None


class LoraConfig(_Strict):
    lora_dir: Annotated[list[str], Field(max_length=1)] = []
    max_lora_rank: int = 64


class LlmArgs(_Strict):
    model: str
    tokenizer: str | None = None
    backend: Literal["pytorch"] = "pytorch"
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    moe_cluster_parallel_size: int | None = None
    gpus_per_node: int | None = None
    max_batch_size: int | None = 2048
    max_num_tokens: int | None = 8192
    max_seq_len: int | None = None
    max_beam_width: int | None = 1
    num_postprocess_workers: int = 0
    num_serve_frontends: int = 1
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"
    reasoning_parser: str | None = None
    otlp_traces_endpoint: str | None = None
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    lora_config: LoraConfig | None = None
    cuda_graph_config: dict | None = {}
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig | None = None
    cache_transceiver_config: CacheTransceiverConfig | None = None


class TransformersTokenizer:
    __slots__ = ()
    eos_token_id = EOS

    def encode(self, text, add_special_tokens=True):
        return [1] * add_special_tokens + list(text.encode())

    def decode(self, token_ids, skip_special_tokens=False):
        shown = [id for id in token_ids if id < 256 and (id > EOS or not skip_special_tokens)]
        return bytes(shown).decode(errors="replace")

    def apply_chat_template(self, conversation, *, tokenize, add_generation_prompt, chat_template):
        assert not tokenize
        text = "".join(f"{turn['role']}: {turn['content']}\n" for turn in conversation)
        return text + "assistant:" * add_generation_prompt


class DefaultInputProcessor:
    pass


class LLM:
    def __init__(self, model, **kwargs):
        record("LLM", model=model, **kwargs)
        for key in kwargs.keys() - LlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = LlmArgs(model=model, **kwargs)
        self.tokenizer = TransformersTokenizer()
        self.input_processor = object() if script().get("vision") else DefaultInputProcessor()
        self._hf_model_config = SimpleNamespace(
            vocab_size=VOCAB_SIZE,
            max_position_embeddings=4096,
            hidden_size=64,
            num_hidden_layers=3,
            num_attention_heads=4,
        )
        if not OLD:
            self.disaggregated_params = {"ctx_dp_rank": 0, "ctx_info_endpoint": ["tcp://ctx:1"]}
        self._ids = itertools.count(1)
        self._has_begun = self._is_shut_down = False
        self._handed_out = {}

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        streaming=False,
        disaggregated_params=None,
        cache_salt=None,
    ):
        if not self._check_health():
            raise RuntimeError("LLM is shutting down")
        record(
            "generate",
            inputs=inputs,
            sampling_params=sampling_params,
            lora_request=lora_request,
            streaming=streaming,
            disaggregated_params=disaggregated_params,
            cache_salt=cache_salt,
        )
        assert inputs.keys() <= {"prompt_token_ids", "multi_modal_data"}
        prompt, params = inputs["prompt_token_ids"], sampling_params
        if not isinstance(prompt, list) or params.end_id is not None:
            raise TypeError("the prompt is not a list, or these SamplingParams were used before")
        if len(prompt) > self.args.max_num_tokens:
            raise RequestError("The prompt length should not exceed max_num_tokens")
        width = params.best_of if params.use_beam_search else 1
        if width != self.args.max_beam_width:
            raise RequestError(f"beam width {width} differs from max_beam_width")
        transceiver = self.args.cache_transceiver_config
        assert transceiver or not disaggregated_params, "kv_cache_transceiver is disabled"
        params.end_id = EOS
        if disaggregated_params and disaggregated_params.request_type == "context_only":
            params.max_tokens = 1
        params.max_tokens = params.max_tokens or (self.args.max_seq_len or 4096) - len(prompt)
        self._has_begun = True
        return RequestOutput(next(self._ids), prompt, params, disaggregated_params, streaming)

    def get_stats(self, timeout=2):
        return self._once("stats") if self.args.enable_iter_perf_stats else []

    def get_kv_cache_events(self, timeout=2):
        assert self._has_begun, "asked for KV events before the first request"
        return self._once("events") if self.args.kv_cache_config.event_buffer_max_size else []

    def shutdown(self):
        self._is_shut_down = True
        record("shutdown")

    def _check_health(self):
        return not self._is_shut_down and script().get("healthy", True)

    def _once(self, name):
        records = script().get(name, [])
        if records == self._handed_out.get(name):
            return []
        self._handed_out[name] = records
        return records
