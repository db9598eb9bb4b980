"""Detects workers that serve different models, from what their /v1/models lists. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath

from disagg_server.proxy.membership.probes import Model

_MAX_URLS_NAMED = 10


def mixed_models_warning(models: Mapping[str, Model]) -> str | None:
    """`models` is by worker url, and covers both roles: KV cannot pass between models either."""
    urls: defaultdict[Model, list[str]] = defaultdict(list)
    for url, model in models.items():
        if model.names:
            urls[model].append(url)
    groups = [same for related in _by_name(urls) for same in _by_checkpoint(related)]
    if len(groups) < 2:
        return None
    found = sorted(_describe({model: urls[model] for model in group}) for group in groups)
    return (
        f"The workers serve {len(groups)} different models: {'; '.join(found)}. Requests are not "
        "routed by model, so answers can come from the wrong one. Give each model its own proxy."
    )


def _by_name(models: Collection[Model]) -> Iterator[list[Model]]:
    """Groups the models that share a name or a checkpoint, directly or through another."""
    groups: list[tuple[set[str], list[Model]]] = []
    for model in models:
        names, members = {*model.names, *filter(None, [model.root])}, [model]
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names |= group[0]
            members += group[1]
        groups.append((names, members))
    return (members for _, members in groups)


def _by_checkpoint(models: list[Model]) -> list[list[Model]]:
    """Splits models that use one name for different checkpoints.

    Only a path's last part is compared, since hosts may keep one checkpoint in different places.
    """
    groups: defaultdict[str, list[Model]] = defaultdict(list)
    for model in models:
        if model.root:
            groups[PurePosixPath(model.root).name].append(model)
    return list(groups.values()) if len(groups) > 1 else [models]


def _describe(workers: Mapping[Model, list[str]]) -> str:
    name = min(name for model in workers for name in model.names)
    root = min((model.root for model in workers if model.root), default=None)
    urls = sorted(url for each in workers.values() for url in each)
    source = f" (from {root[:200]!r})" if root else ""
    more = f" and {len(urls) - _MAX_URLS_NAMED} more" if len(urls) > _MAX_URLS_NAMED else ""
    return f"{name[:200]!r}{source} at {', '.join(urls[:_MAX_URLS_NAMED])}{more}"
