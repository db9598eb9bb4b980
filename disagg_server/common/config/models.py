"""What a config means, once it is loaded. Field names are TensorRT-LLM's keys."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from disagg_server.common.config.fields import (
    Block,
    Count,
    Host,
    Secret,
    Size,
    Url,
    role_choice,
)
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.config.registries import DisaggCluster, MetadataServer
from disagg_server.common.config.registries import MinimalInstances as MinimalInstances
from disagg_server.common.config.routers import Router
from disagg_server.common.core.labels import Labels

SECTIONS = ("context_servers", "generation_servers")

ScheduleStyle = Literal["context_first", "generation_first"]


class Section(Block):
    """The workers of one role. `urls` is empty, or has `num_instances` entries."""

    num_instances: Count = 1
    urls: tuple[Url, ...] = ()
    labels: dict[str, Labels] = Field(default={})  # by url, for the workers that have any
    router: Router = Router()
    # Kept out of repr because they can hold tokens, as in `env_overrides`.
    worker_args: dict[str, Any] = Field(default={}, repr=False)


class ConditionalDisagg(Block):
    """`conditional_disagg_config`: when a decode worker does a prefill itself."""

    max_local_prefill_length: Count = 0


class Otlp(Block):
    """`otlp_config`: where traces are sent."""

    otlp_traces_endpoint: str | None = None


class Settings(Block):
    """The top-level keys that are the proxy's own, and so are not inherited by the sections."""

    hostname: Host = "localhost"
    port: Annotated[Count, Field(le=65535)] = 8000
    # With a fault every 2 s in the chaos benchmark, 3 retries still lost 1 request in 10,000.
    max_retries: Count = 5
    node_id: Annotated[Count, Field(le=255)] | None = None
    schedule_style: Annotated[ScheduleStyle, role_choice(*get_args(ScheduleStyle))] = (
        "context_first"
    )
    allow_request_chat_template: bool = False
    gen_strip_message_history: bool = False
    gen_tokids_ctxbytes: bool = False
    server_keep_alive_timeout: Count = 75
    internal_request_auth_key: Secret | None = None
    bounded_replay_on_generation: bool = False
    proxy: ProxySettings = Field(default_factory=ProxySettings)

    conditional_disagg_config: ConditionalDisagg | None = None
    disagg_cluster: DisaggCluster | None = None
    otlp_config: Otlp | None = None
    perf_metrics_max_requests: Count = 0
    return_perf_metrics: bool = False
    perf_metrics_output_dir: str | None = None
    num_workers: Annotated[Size, Field(le=64)] = 1
    disagg_coordinator_url: str | None = None
    conversation_affinity_header_for_subagents: str | None = None
    subagent_affinity_scope: Annotated[
        Literal["context", "both"], role_choice("context", "both")
    ] = "context"
    ctx_strip_message_history: bool = False
    output_length_prediction: Any = None


class Config(Settings):
    """A fully loaded config: the top-level settings, both sections and the environment's part."""

    context: Section = Section()
    generation: Section = Section()
    gen_only: bool = False
    metadata_server: MetadataServer | None = None  # from the file that -m names

    @property
    def worker_sources(self) -> list[str]:
        """Where workers can come from, other than the sections' `urls`."""
        sources = {
            "disagg_cluster": self.disagg_cluster,
            "the metadata server": self.metadata_server,
            "Kubernetes": self.proxy.kubernetes,
            "the admin API": self.proxy.admin_key,
        }
        return [name for name, source in sources.items() if source]

    @property
    def aggregated(self) -> bool:
        """Whether there can be no context worker, so that generation workers do both phases."""
        return not (self.context.num_instances or self.worker_sources or self.gen_only)

    @property
    def context_is_optional(self) -> bool:
        return self.aggregated or self.proxy.fallback_to_aggregated
