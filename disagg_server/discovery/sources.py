"""The sources that a config asks for. Their libraries are imported only then."""

import httpx

from disagg_server.config.models import Config
from disagg_server.discovery.members import Source
from disagg_server.discovery.store import HttpStore


def serves_store(config: Config) -> bool:
    cluster = config.disagg_cluster
    return cluster is not None and cluster.cluster_uri.lower().startswith("http")


def make_sources(config: Config, workers: httpx.AsyncClient) -> list[Source]:
    """`workers` carries the workers' key, and so is for nothing else."""
    sources: list[Source] = []
    if config.disagg_cluster is not None and serves_store(config):
        sources.append(HttpStore(config.disagg_cluster.cluster_name))
    return sources
