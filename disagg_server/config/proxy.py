"""The `proxy:` block: the settings that TensorRT-LLM's config does not have."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, FilePath

from disagg_server.config.fields import AnyCase, Block, Count, Number, Secret, Size, fits_header

Seconds = Annotated[Number, Field(gt=0)]


class ProxySettings(Block):
    model_config = ConfigDict(allow_inf_nan=False)

    dialect: Annotated[Literal["auto", "trtllm", "vllm", "sglang"], AnyCase] = "auto"
    transport: Annotated[Literal["fast", "httpx"], AnyCase] = "fast"
    server_start_timeout: Seconds = 180
    request_timeout: Seconds = 180
    connect_timeout: Seconds = 5
    heartbeat_interval: Seconds = 15
    kv_lease_duration: Seconds = 30
    max_handoffs: Size = 1024
    hold_prefills: bool = True
    overflow_prefills: bool = False
    max_index_blocks: Size = 1 << 20
    relay_paths: tuple[Annotated[str, Field(pattern=r"^(/[\w.-]+)+$")], ...] = (
        "/tokenize",
        "/detokenize",
        "/v1/tokenize",
        "/v1/detokenize",
        "/v1/messages/count_tokens",
        "/tokenizer_info",
    )
    worker_ca_file: FilePath | None = None
    worker_api_key: Annotated[Secret, AfterValidator(fits_header)] | None = None

    health_interval: Seconds = 2
    health_timeout: Seconds = 3
    unhealthy_threshold: Size = 3
    readmission_time: Number = 10
    retry_budget: Number = 0.2
    max_resumes: Count = 3
    stall_timeout: Seconds = 30
    max_reply_bytes: Size = 256 << 20
    max_event_bytes: Size = 16 << 20
