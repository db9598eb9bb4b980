"""Where workers register: the `disagg_cluster` block, and the metadata server's file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, FilePath, model_validator

from disagg_server.common.config.fields import AnyCase, Block, Count, Host, Number, Secret, Size
from disagg_server.common.config.urls import join_url, normalise_url

_ETCD = "etcd://"
_Seconds = Annotated[Number, Field(gt=0)]


def _normalise_cluster_uri(uri: str) -> str:
    if "@" in uri:
        raise ValueError("holds a user name or password. Give them as `user` and `password`")
    uri = uri.strip().lower()
    if uri.startswith(("http://", "https://")) and "," not in uri:
        return normalise_url(uri)
    members = [member.strip().removeprefix(_ETCD) for member in uri.split(",")]
    if not uri.startswith(_ETCD) or any("://" in member for member in members):
        raise ValueError(
            "must be http://host:port, which is the proxy's own store, or etcd://host:port. "
            "Only etcd may have several addresses, with commas between them"
        )
    return _ETCD + ",".join(normalise_url(member).removeprefix("http://") for member in members)


class EtcdAccess(Block):
    """The credentials and TLS files for etcd, shared by both kinds of registry."""

    model_config = ConfigDict(allow_inf_nan=False)

    user: str | None = None
    password: Secret | None = None
    ca_cert: FilePath | None = None
    cert_key: FilePath | None = None
    cert_cert: FilePath | None = None
    record_auth_key: Secret | None = None

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for pair in (("user", "password"), ("cert_cert", "cert_key")):
            for given, needed in (pair, pair[::-1]):
                if getattr(self, given) and not getattr(self, needed):
                    raise ValueError(f"has {given}, which needs {needed} too")
        return self

    @property
    def scheme(self) -> str:
        return "https" if self.ca_cert or self.cert_cert else "http"


class MinimalInstances(Block):
    """How many healthy workers each role needs for the proxy to be ready."""

    context_servers: Count = 1
    generation_servers: Count = 1


class DisaggCluster(EtcdAccess):
    """The `disagg_cluster` block: the registry that workers join, and their heartbeat."""

    cluster_uri: Annotated[str, AfterValidator(_normalise_cluster_uri)]
    cluster_name: str = ""
    minimal_instances: MinimalInstances = MinimalInstances()
    heartbeat_interval_sec: _Seconds = 5
    inactive_timeout_sec: _Seconds = 10

    @property
    def on_etcd(self) -> bool:
        return self.cluster_uri.startswith(_ETCD)

    @property
    def urls(self) -> list[str]:
        if not self.on_etcd:
            return [self.cluster_uri]
        members = self.cluster_uri.removeprefix(_ETCD).split(",")
        return [f"{self.scheme}://{member}" for member in members]


class MetadataServer(EtcdAccess):
    """The file that `-m` names: TensorRT-LLM's older registry, whose etcd keys have no TTL."""

    server_type: Annotated[Literal["etcd"], AnyCase]
    hostname: Host = "localhost"
    port: Annotated[Size, Field(le=65535)] = 2379
    health_check_timeout: _Seconds = 5
    refresh_interval: _Seconds = 10

    @property
    def urls(self) -> list[str]:
        return [join_url(self.scheme, self.hostname, self.port)]
