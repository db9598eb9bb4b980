"""The `proxy:` block: the settings that TensorRT-LLM's config does not have."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, FilePath, PositiveFloat


class ProxySettings(BaseModel):
    """Times are in seconds."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    transport: Literal["fast", "httpx"] = "fast"
    server_start_timeout: PositiveFloat = 180
    request_timeout: PositiveFloat = 180
    connect_timeout: PositiveFloat = 5
    heartbeat_interval: PositiveFloat = 15
    worker_ca_file: FilePath | None = None
