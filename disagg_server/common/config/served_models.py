"""The `proxy:` keys that name models and revisions."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from disagg_server.common.config.fields import AnyCase, Block, Number, Revision

KvConnector = Annotated[Literal["nixl", "mooncake", "shared_store"], AnyCase]
ModelName = Annotated[str, Field(min_length=1)]


class ModelSettings(Block):
    """What may differ between the models behind one proxy."""

    tokenizer: str | None = None
    kv_connector: KvConnector | None = None


def _as_mapping(models: object) -> object:
    """A list of names is short for names with no settings."""
    if isinstance(models, str):
        models = [models]
    if isinstance(models, list):
        if not all(isinstance(name, str) for name in models):
            raise ValueError("must be a list of names, or a mapping from each name to its settings")
        models = dict.fromkeys(models)
    if isinstance(models, dict):
        return {name: {} if settings is None else settings for name, settings in models.items()}
    return models


def _no_chains(aliases: dict[str, str]) -> dict[str, str]:
    for alias, target in aliases.items():
        if target in aliases:
            raise ValueError(f"{alias} leads to {target}, which is an alias too. Name the model")
    return aliases


def _some_weight(weights: dict[str, float]) -> dict[str, float]:
    if weights and not any(weights.values()):
        raise ValueError("are all 0, so no revision would get a request")
    return weights


Models = Annotated[dict[ModelName, ModelSettings], BeforeValidator(_as_mapping)]
ModelAliases = Annotated[dict[ModelName, ModelName], AfterValidator(_no_chains)]
RevisionWeights = Annotated[dict[Revision, Number], AfterValidator(_some_weight)]
