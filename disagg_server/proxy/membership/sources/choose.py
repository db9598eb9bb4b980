"""The sources that a config asks for. A source's library is imported only if it is used."""

import httpx

from disagg_server.common.config.models import Config
from disagg_server.common.registry.members import Source
from disagg_server.proxy.membership.sources.etcd import EtcdSource
from disagg_server.proxy.membership.sources.metadata import MetadataSource
from disagg_server.proxy.membership.sources.store import HttpStore


def serves_store(config: Config) -> bool:
    cluster = config.disagg_cluster
    return cluster is not None and not cluster.on_etcd


def make_sources(config: Config, workers: httpx.AsyncClient) -> list[Source]:
    """The client `workers` sends the workers' API key, so it must be used for nothing else."""
    sources: list[Source] = []
    if cluster := config.disagg_cluster:
        sources.append(EtcdSource(cluster) if cluster.on_etcd else HttpStore(cluster.cluster_name))
    if config.metadata_server is not None:
        sources.append(MetadataSource(config.metadata_server, workers))
    if config.proxy.kubernetes is not None:
        from disagg_server.proxy.membership.sources.kubernetes import KubernetesSource

        sources.append(KubernetesSource(config.proxy.kubernetes))
    return sources
