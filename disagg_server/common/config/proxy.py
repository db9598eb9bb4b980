"""The `proxy:` block: the settings that TensorRT-LLM's config does not have."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, FilePath, IPvAnyNetwork, model_validator

from disagg_server.common.config.fields import (
    AnyCase,
    ApiKey,
    ApiKeys,
    Block,
    Count,
    Number,
    Secret,
    Size,
)
from disagg_server.common.config.gateway import HeaderName, Origins, PassedHeaders, RootPath
from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.config.registries import MinimalInstances
from disagg_server.common.config.served_models import (
    KvConnector,
    ModelAliases,
    Models,
    ModelSettings,
    RevisionWeights,
)
from disagg_server.common.config.shared_state import StorePrefix, StoreUrl
from disagg_server.common.config.tenants import Tenants

Seconds = Annotated[Number, Field(gt=0)]

_OPERATORS_KEYS = ("api_keys", "monitor_key")


class ProxySettings(Block):
    """The proxy's own timeouts, limits, keys and features. Times are seconds, sizes bytes."""

    model_config = ConfigDict(allow_inf_nan=False)

    dialect: Annotated[Literal["auto", "trtllm", "vllm", "sglang"], AnyCase] = "auto"
    transport: Annotated[Literal["fast", "httpx"], AnyCase] = "fast"
    kv_connector: KvConnector = "nixl"
    kv_role: Annotated[Literal["kv_both"], AnyCase] | None = None
    models: Models = Field(default={})
    model_aliases: ModelAliases = Field(default={})
    revision_weights: RevisionWeights = Field(default={})
    fallback_to_aggregated: bool = False
    rebalance: bool = False
    rebalance_dwell: Annotated[Number, Field(ge=1)] = 60
    rebalance_minimum: MinimalInstances = MinimalInstances()

    server_start_timeout: Seconds = 180
    request_timeout: Seconds = 180
    connect_timeout: Seconds = 5
    heartbeat_interval: Seconds = 15
    kv_lease_duration: Seconds = 30
    max_handoffs: Size = 1024
    hold_prefills: bool = True
    overflow_prefills: bool = False
    local_prefill: Literal["auto"] | None = None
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
    worker_api_key: ApiKey | None = None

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
    ttft_target: Seconds | None = None
    itl_target: Seconds | None = None
    api_keys: ApiKeys = ()
    tenants: Tenants = Field(default={})
    monitor_key: ApiKey | None = None
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    shutdown_grace: Number = 5
    drain_timeout: Number = 20

    gateway_key: ApiKey | None = None
    tenant_header: HeaderName = "x-tenant"
    root_path: RootPath = ""
    cors_origins: Origins = ()
    forward_headers: PassedHeaders = ()
    return_headers: PassedHeaders = ()

    admin_key: ApiKey | None = None
    store_networks: tuple[IPvAnyNetwork, ...] = (IPv4Network("127.0.0.0/8"), IPv6Network("::1/128"))
    replicas: Size = 1
    shared_state: StoreUrl | None = None
    shared_state_prefix: StorePrefix = "disagg"
    access_log: bool = False
    record_dir: str | None = None
    record_max_bytes: Size = 1 << 30
    record_salt: Secret | None = None
    kubernetes: KubernetesSettings | None = None

    @property
    def needs_key(self) -> bool:
        """Whether inference does. A `monitor_key` alone closes only the operators' pages."""
        return bool(self.api_keys or self.tenants)

    @property
    def is_replicated(self) -> bool:
        """Whether other proxies may share the workers."""
        return self.replicas > 1 or self.shared_state is not None

    def model_settings(self, names: Iterable[str]) -> ModelSettings:
        """The settings of the model that has these names."""
        found = (self.models[name] for name in sorted(names) if name in self.models)
        return next(found, ModelSettings())

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("has tls_key_file, which needs tls_cert_file too")
        return self

    @model_validator(mode="after")
    def _rebalancing_needs_one_leader(self) -> Self:
        if self.rebalance and self.replicas > 1 and self.shared_state is None:
            raise ValueError(
                "has rebalance with replicas above 1, but each replica would move workers without "
                "the others knowing. Set shared_state, or leave rebalance off"
            )
        return self

    @model_validator(mode="after")
    def _gateway_needs_tenants(self) -> Self:
        if self.gateway_key and not self.tenants:
            raise ValueError("has gateway_key, which needs tenants for the gateway to name")
        if self.gateway_key and self.tenant_header in self.forward_headers:
            raise ValueError(
                "has tenant_header among forward_headers, so any client could give the workers "
                "another tenant's name. Remove it there"
            )
        return self

    @model_validator(mode="after")
    def _each_key_has_one_holder(self) -> Self:
        holders = {
            "api_keys": self.api_keys,
            "monitor_key": [self.monitor_key],
            "gateway_key": [self.gateway_key],
            **{f"tenants.{name}.api_keys": each.api_keys for name, each in self.tenants.items()},
        }
        # The admin key may be an operator's other key too.
        found = {} if self.admin_key is None else {self.admin_key: "admin_key"}
        for place, keys in holders.items():
            for key in filter(None, keys):
                first = found.get(key, place)
                if first != place and (first != "admin_key" or place not in _OPERATORS_KEYS):
                    raise ValueError(f"has one key in both {first} and {place}. Give each its own")
                found[key] = place
        return self
