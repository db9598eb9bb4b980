"""Warnings about keys that the proxy does not read, although they look meant for it.

Such a key cannot be an error: any key that is not the proxy's may be a worker's argument.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from disagg_server.common.config.errors import key_path
from disagg_server.common.config.models import SECTIONS, Config, Settings
from disagg_server.common.config.placement import TOP_LEVEL, right_place, write_as
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.config.routers import RouterArgs, RouterKeys
from disagg_server.common.config.sections import OWN_KEYS, SectionKeys
from disagg_server.common.config.security import (
    API_KEYS,
    CHAT_TEMPLATES,
    TENANTS,
    SecuritySetting,
    security_setting,
)
from disagg_server.common.config.spelling import near_miss
from disagg_server.common.core.roles import ROLE_ALIASES

_WORKER_ARGS = (
    "model",
    "served_model_name",
    "engine",
    "backend",
    "sim",
    "max_seq_len",
    "free_gpu_memory_fraction",
    "cache_transceiver_config",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    # These are also top-level keys of the proxy, but are valid in a section too.
    "allow_request_chat_template",
    "bounded_replay_on_generation",
    "disagg_cluster",
    "perf_metrics_max_requests",
    "perf_metrics_output_dir",
    "return_perf_metrics",
)
_IN_SECTION = (*SectionKeys.model_fields, *_WORKER_ARGS)
_IN_ROUTER = (*RouterKeys.model_fields, *RouterArgs.model_fields)
# The keys of these blocks are environment variables, or etcd's own credentials.
_NOT_SEARCHED = ("env_overrides", "disagg_cluster")
_SYNONYMS = (
    {"host": "hostname"}
    | {key: f"router.{key}" for key in ("type", "filters", "scorers")}
    | {alias: f"{role}_servers" for alias, role in ROLE_ALIASES.items()}
)
_SECTION_NAMES = tuple(f"{alias}_servers" for alias in ROLE_ALIASES)
_MOST_KEYS_SHOWN = 8


class _Stray(NamedTuple):
    path: tuple[object, ...]
    meant: SecuritySetting | str  # the security setting that it resembles, or else a warning


def stray_key_warnings(data: dict[str, Any], sections: Sequence[str], config: Config) -> list[str]:
    """The warnings, security settings first. `sections` has the file's two section names."""
    shared = {k: v for k, v in data.items() if k not in (*Settings.model_fields, *sections)}
    strays = list(_search(shared, (), (*TOP_LEVEL, *_SECTION_NAMES, *_IN_SECTION)))
    for name in sections:
        strays += _search(data.get(name) or {}, (name,), _IN_SECTION)

    warnings = [
        _not_applied(path, meant, config, in_section=path[0] in sections)
        for path, meant in strays
        if isinstance(meant, SecuritySetting)
    ]
    warnings += _chat_templates(sections, config)
    if not any(data.get(name) for name in sections):
        named = {path[0] for path, _ in strays if len(path) == 1}
        warnings += _no_sections({k: v for k, v in shared.items() if k not in named}, config)
    return warnings + [f"{key_path(*path)}: {m}" for path, m in strays if isinstance(m, str)]


def _search(value: object, where: tuple[object, ...], known: Sequence[str]) -> Iterator[_Stray]:
    """Find stray keys. `known` has the keys valid here, and is empty in a worker argument."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _search(item, (*where, index), ())
    for key, item in value.items() if isinstance(value, dict) else ():
        path, name = (*where, key), str(key)
        # A plugin's arguments are its own business, whatever they are called.
        if name in _NOT_SEARCHED or (known is _IN_ROUTER and name in RouterKeys.model_fields):
            continue
        inside = list(_search(item, path, _IN_ROUTER if known and name == "router" else ()))
        if name in known:
            yield from inside
        elif setting := _meant_setting(name, where):
            # A block such as `tls:` holds settings. Under `api_keys:`, the keys may be secrets.
            # A tenant's `api_keys` must not move to `proxy.api_keys`, which have every right.
            held = [s for s in inside if not isinstance(s.meant, str) and setting is not TENANTS]
            yield from held or [_Stray(path, setting)]
        else:
            if warning := _warning(name, known):
                yield _Stray(path, warning)
            yield from inside


def _meant_setting(name: str, where: tuple[object, ...]) -> SecuritySetting | None:
    """The block's name may be part of the setting's, as in `admin: {key: ...}`."""
    joined = (f"{block}_{name}" for block in where[-1:])
    return next(filter(None, map(security_setting, (*joined, name))), None)


def _warning(name: str, known: Sequence[str]) -> str | None:
    if not known:
        misplaced = name in ProxySettings.model_fields
        return f"is not read by the proxy. {right_place(name)}" if misplaced else None
    meant = near_miss(name, known)
    if known is _IN_ROUTER:
        hint = f"Did you mean {meant}?" if meant else right_place(name)
        return f"is ignored. {hint or 'No router has such an argument.'}"
    meant = None if name in ProxySettings.model_fields else _SYNONYMS.get(name, meant)
    hint = f"Did you mean {meant}?" if meant else right_place(name)
    return hint and f"is taken as a worker argument. {hint}"


def _not_applied(
    path: tuple[object, ...], setting: SecuritySetting, config: Config, *, in_section: bool
) -> str:
    effect = setting.consequence
    if setting.is_set(config):
        effect = f"only the value of {setting.path} counts"
    elif setting.key == "tls_key_file" and config.proxy.tls_cert_file:
        effect = "the private key is read from proxy.tls_cert_file"
    fix = write_as(setting.path)
    if setting is API_KEYS and in_section:
        fix += " The key that the proxy sends to workers is proxy.worker_api_key."
    return f"{key_path(*path)}: SECURITY SETTING NOT APPLIED: {effect}. {fix}"


def _chat_templates(sections: Sequence[str], config: Config) -> Iterator[str]:
    """Warn if a section sets this permission, since there it applies only to the workers."""
    key, allowed = CHAT_TEMPLATES.key, config.allow_request_chat_template
    effect = "the proxy accepts a chat_template from any client"
    for name, section in zip(sections, (config.context, config.generation), strict=True):
        if section.worker_args.get(key) is (not allowed):
            yield (
                f"{name}.{key}: SECURITY SETTING NOT APPLIED to the proxy, only to these workers: "
                f"{effect if allowed else CHAT_TEMPLATES.consequence}. {write_as(key)}"
            )


def _no_sections(shared: Mapping[str, Any], config: Config) -> Iterator[str]:
    """A file needs no section if its workers are discovered, or if it says what `up` starts."""
    if config.disagg_cluster or config.proxy.kubernetes:
        return
    keys = [key for key in shared if key not in OWN_KEYS]
    names_workers = any(isinstance(shared.get(key), str) for key in ("engine", "model"))
    if keys and not (names_workers and set(keys) <= set(_IN_SECTION)):
        shown = ", ".join(map(key_path, keys[:_MOST_KEYS_SHOWN]))
        yield (
            f"the file has neither {' nor '.join(SECTIONS)}, so it may be another program's "
            "config. Each role gets the default of one worker with no address, and these keys are "
            f"taken as worker arguments: {shown}{', ...' * (len(keys) > _MOST_KEYS_SHOWN)}."
        )
