from tensorrt_llm.executor.result import RequestError
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.params import (
    DisaggregatedParams,
    DisaggScheduleStyle,
    GuidedDecodingParams,
    LoRARequest,
    SamplingParams,
)

__all__ = [
    "LLM",
    "DisaggScheduleStyle",
    "DisaggregatedParams",
    "GuidedDecodingParams",
    "LoRARequest",
    "RequestError",
    "SamplingParams",
]
