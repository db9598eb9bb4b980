"""A config as `check` shows it. Secrets are masked, and worker arguments are only named."""

import json
from typing import Any

from disagg_server.common.config.errors import key_path
from disagg_server.common.config.models import Config, Section
from disagg_server.common.config.urls import join_url

# An address of another service can carry a password, so these show only whether they are set.
_ONLY_WHETHER_SET = ("disagg_cluster", "otlp_config", "disagg_coordinator_url")


def as_data(config: Config) -> dict[str, Any]:
    sections = {"context": _section(config.context), "generation": _section(config.generation)}
    settings = config.model_dump(mode="json", exclude={*sections, "metadata_server"})
    return sections | settings | {k: getattr(config, k) is not None for k in _ONLY_WHETHER_SET}


def _section(section: Section) -> dict[str, Any]:
    return {
        "num_instances": section.num_instances,
        "urls": list(section.urls),
        "revisions": {url: labels.revision for url, labels in section.labels.items()},
        "router": section.router.type,
        # JSON has no infinity, which `load_cap` may be. This writes it as null.
        "router_args": json.loads(section.router.model_dump_json())["args"],
        "filters": [each.type for each in section.router.filters],
        "scorers": [each.type for each in section.router.scorers],
        "worker_args": sorted(map(key_path, section.worker_args)),
    }


def as_text(config: Config) -> str:
    data, defaults = as_data(config), as_data(Config())
    scheme = "https" if config.proxy.tls_cert_file else "http"
    lines = [f"proxy: {join_url(scheme, config.hostname, config.port)}"]
    for key, value in data.items():
        if key not in ("context", "generation", "hostname", "port", "proxy"):
            lines += _changed(key, value, defaults[key])
    for key, value in data["proxy"].items():
        if key != "tenants":
            lines += _changed(key, value, defaults["proxy"][key])
    lines += [_tenant_line(name, each) for name, each in data["proxy"]["tenants"].items()]
    for role in ("context", "generation"):
        if role == "context" and config.aggregated:
            lines.append("context: no workers, so generation workers serve whole requests")
        else:
            lines += _section_lines(role, data[role], _without_urls(config))
    return "\n".join(lines)


def _changed(key: str, value: object, default: object) -> list[str]:
    return [] if value == default else [f"  {key}: {_show(value)}"]


def _tenant_line(name: str, tenant: dict[str, Any]) -> str:
    count = len(tenant["api_keys"])
    shown = (key for key in tenant if key != "api_keys" and tenant[key] is not None)
    settings = ", ".join(f"{key}={_show(tenant[key])}" for key in shown)
    return f"  tenant {name}: {count or 'no'} key{'' if count == 1 else 's'}, {settings}"


def _without_urls(config: Config) -> str:
    """The end of a sentence that says where a role with no `urls` gets its workers."""
    if names := config.worker_sources:
        return f"and `disaggregated` takes workers from {' and '.join(names)}"
    return "but `disaggregated` needs urls"


def _section_lines(role: str, section: dict[str, Any], without_urls: str) -> list[str]:
    count = section["num_instances"]
    lines = [f"{role}: {count} worker{'' if count == 1 else 's'}, routed by {section['router']}"]
    revisions = {url: f" (revision {name})" for url, name in section["revisions"].items()}
    lines += [f"  {url}{revisions.get(url, '')}" for url in section["urls"]]
    if count and not section["urls"]:
        lines.append(f"  no urls: `up` picks ports, {without_urls}")
    if section["router_args"]:
        args = (f"{key}={_show(value)}" for key, value in section["router_args"].items())
        lines.append(f"  router arguments: {', '.join(args)}")
    for key in ("filters", "scorers"):
        if section[key]:
            lines.append(f"  {key}: {', '.join(section[key])}")
    if section["worker_args"]:
        lines.append(f"  worker arguments: {', '.join(section['worker_args'])}")
    return lines


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
