"""The `proxy:` block: the settings that TensorRT-LLM's config does not have."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FilePath, PositiveFloat, PositiveInt

DialectName = Literal["auto", "trtllm", "vllm", "sglang"]


class ProxySettings(BaseModel):
    """Times are in seconds."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    dialect: DialectName = "auto"
    transport: Literal["fast", "httpx"] = "fast"
    server_start_timeout: PositiveFloat = 180
    request_timeout: PositiveFloat = 180
    connect_timeout: PositiveFloat = 5
    heartbeat_interval: PositiveFloat = 15
    kv_lease_duration: PositiveFloat = 30
    max_handoffs: PositiveInt = 1024
    relay_paths: tuple[Annotated[str, Field(pattern=r"^(/[\w.-]+)+$")], ...] = (
        "/tokenize",
        "/detokenize",
        "/v1/tokenize",
        "/v1/detokenize",
        "/v1/messages/count_tokens",
        "/tokenizer_info",
    )
    worker_ca_file: FilePath | None = None
