"""Where a key belongs, for messages about one that was written somewhere else."""

from disagg_server.common.config.models import SECTIONS, Settings
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.config.security import security_setting
from disagg_server.common.config.spelling import near_miss, same_name

TOP_LEVEL = (*Settings.model_fields, *SECTIONS)


def right_place(key: str) -> str | None:
    """A sentence that says how to write the proxy's setting that `key` resembles, if any."""
    if setting := security_setting(key):
        return write_as(setting.path)
    name = key.removeprefix("proxy.")
    paths = {own: f"proxy.{own}" for own in ProxySettings.model_fields}
    paths |= {own: own for own in TOP_LEVEL}
    meant = same_name(name, paths) or near_miss(name, paths)
    return write_as(paths[meant]) if meant else None


def write_as(path: str) -> str:
    block, _, key = path.rpartition(".")
    if block:
        return f"The right key is {path}: write `{key}:` indented under `{block}:`."
    return f"The right key is {key}: write it at the top level, with no indentation."
