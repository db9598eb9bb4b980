"""Checks that a worker's engine and mode suit the role and the cluster that it is listed in."""

import logging

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.dialects import sglang
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership.probes import Description

log = logging.getLogger(__name__)

_SGLANG_AGGREGATED = "null"


def choose_dialect(config: Config, model: str, seen: str | None) -> str:
    """`seen` is the workers' engine, if known. Raises `StartupError` if the config rules it out."""
    name: str = config.proxy.dialect
    why = "as configured"
    if name == "auto":
        name = seen or "trtllm"
        why = "told from what the workers answer" if seen else "the workers name no engine"
    make_dialect(name, config)
    log.info("Dialect: %s (%s)%s", name, why, f", for {model[:200]!r}" if model else "")
    if seen not in (None, name):
        log.warning("The dialect is set to %s, but the workers answer like %s", name, seen)
    return name


def check_role(config: Config, url: str, role: Role, found: Description) -> None:
    """An SGLang worker in the wrong role would leave every request waiting for its partner."""
    mode, wanted = found.server_info.get("disaggregation_mode"), sglang.MODES[role]
    if role == "generation" and config.aggregated:
        if mode not in (None, _SGLANG_AGGREGATED):
            raise StartupError(
                f"{url} runs with --disaggregation-mode {mode}, and so cannot serve a request with "
                "no context worker. Start it without that flag, or list context workers."
            )
        return
    may_be_whole = config.context_is_optional and not config.context.num_instances
    if may_be_whole and (role, mode) == ("generation", _SGLANG_AGGREGATED):
        return
    if mode is not None and mode != wanted:
        raise StartupError(
            f"{url} is listed under {role}_servers, but runs with "
            f"--disaggregation-mode {mode}. Start it with --disaggregation-mode {wanted}."
        )


def switched_to(role: Role, found: Description) -> Role | None:
    """The role in which a worker that can switch now runs, if that is not `role`."""
    if not found.server_info.get(sglang.SWITCHES):
        return None
    mode = found.server_info.get("disaggregation_mode")
    return next((r for r, name in sglang.MODES.items() if name == mode and r != role), None)


def check_engine(config: Config, dialect: str, found: Description) -> None:
    """KV cannot pass between engines. A configured dialect overrides what a worker seems to be."""
    if config.proxy.dialect == "auto" and found.dialect not in (None, dialect):
        raise StartupError(f"it answers like {found.dialect}, but the other workers are {dialect}")
