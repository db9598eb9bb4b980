"""The `proxy:` block: the settings that TensorRT-LLM's config does not have."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, FilePath, IPvAnyNetwork, model_validator

from disagg_server.common.config.fields import (
    AnyCase,
    ApiKeys,
    Block,
    Count,
    Number,
    Secret,
    Size,
    fits_header,
)
from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.config.served_models import (
    KvConnector,
    ModelAliases,
    Models,
    ModelSettings,
    RevisionWeights,
)
from disagg_server.common.config.tenants import Tenants

Seconds = Annotated[Number, Field(gt=0)]


class ProxySettings(Block):
    """The proxy's own timeouts, limits, keys and features. Times are seconds, sizes bytes."""

    model_config = ConfigDict(allow_inf_nan=False)

    dialect: Annotated[Literal["auto", "trtllm", "vllm", "sglang"], AnyCase] = "auto"
    transport: Annotated[Literal["fast", "httpx"], AnyCase] = "fast"
    kv_connector: KvConnector = "nixl"
    models: Models = Field(default={})
    model_aliases: ModelAliases = Field(default={})
    revision_weights: RevisionWeights = Field(default={})
    fallback_to_aggregated: bool = False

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
        "/_internal/tokenize",
    )
    response_store_bytes: Count = 256 << 20
    response_store_ttl: Seconds = 3600
    worker_ca_file: FilePath | None = None
    worker_api_key: Annotated[Secret, AfterValidator(fits_header)] | None = None

    health_interval: Seconds = 2
    health_timeout: Seconds = 3
    unhealthy_threshold: Size = 3
    readmission_time: Number = 10
    retry_budget: Number = 0.2
    max_resumes: Count = 3
    resume_safe_fields: tuple[str, ...] = ()
    tool_call_hold: Number = 60
    stall_timeout: Seconds = 30
    max_reply_bytes: Size = 256 << 20
    max_event_bytes: Size = 16 << 20

    max_body_bytes: Size = 64 << 20
    max_buffered_bytes: Size = 1 << 30
    max_json_depth: Size = 128
    max_header_bytes: Size = 64 << 10
    receive_timeout: Seconds = 30
    min_receive_rate: Size = 4096
    send_timeout: Seconds = 60
    max_concurrent_requests: Size = 32768
    max_queued_requests: Count = 1024
    queue_timeout: Seconds = 30
    api_keys: ApiKeys = ()
    tenants: Tenants = Field(default={})
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    shutdown_grace: Number = 5
    drain_timeout: Number = 20

    admin_key: Annotated[Secret, AfterValidator(fits_header)] | None = None
    store_networks: tuple[IPvAnyNetwork, ...] = (IPv4Network("127.0.0.0/8"), IPv6Network("::1/128"))
    replicas: Size = 1
    access_log: bool = False
    kubernetes: KubernetesSettings | None = None

    def model_settings(self, names: Iterable[str]) -> ModelSettings:
        """The settings of the model that has these names."""
        found = (self.models[name] for name in sorted(names) if name in self.models)
        return next(found, ModelSettings())

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("has tls_key_file, which needs tls_cert_file too")
        return self
