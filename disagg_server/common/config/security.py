"""The security settings: other names that people give them, and what happens without each."""

import re
from operator import attrgetter
from typing import NamedTuple

from disagg_server.common.config.models import Config
from disagg_server.common.config.spelling import near_miss


class SecuritySetting(NamedTuple):
    """A config key that protects the proxy or its workers."""

    path: str
    synonyms: str  # a regular expression for a name in lower case, with no separators
    consequence: str  # of leaving it at its default

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    def is_set(self, config: Config) -> bool:
        value = attrgetter(self.path)
        return bool(value(config) != value(Config()))


_KEY = "(api|auth|bearer)?(key|token|secret|password)s?"
_TLS = "(tls|ssl|https)"
_FILE = "(file|path)?"
_PLAIN_HTTP = "the proxy serves plain HTTP, so prompts and API keys travel unencrypted"

API_KEYS = SecuritySetting(
    "proxy.api_keys",
    "(client|server)?(api|bearer)(key|token|secret)s?(file)?|auth(tokens?)?|(client|master)keys?",
    "anyone who can reach the proxy can use it with no key",
)
AUTH_KEY = SecuritySetting(
    "internal_request_auth_key",
    f"authkey|(internal(request)?|request|handoff){_KEY}",
    "hand-offs are not signed with this key, and a worker with no key takes them from anyone",
)
CHAT_TEMPLATES = SecuritySetting(
    "allow_request_chat_template",
    "(allow|trust|enable)(request|custom)?chattemplates?",
    "the proxy refuses every request that brings a chat_template",
)
TENANTS = SecuritySetting(
    "proxy.tenants", "tenants?", "their keys, quotas and model lists do not count"
)
_SETTINGS = (
    API_KEYS,
    AUTH_KEY,
    CHAT_TEMPLATES,
    SecuritySetting("proxy.admin_key", f"admin{_KEY}", "the admin API is off"),
    TENANTS,
    SecuritySetting(
        "proxy.monitor_key",
        f"(monitor(ing)?|metrics){_KEY}",
        "this key does not protect the metrics and the status",
    ),
    SecuritySetting("proxy.gateway_key", f"gateway{_KEY}", "no gateway can name a tenant"),
    SecuritySetting(
        "proxy.worker_api_key",
        f"(workers?|upstream|backend){_KEY}",
        "the proxy sends its workers no key, so it can use only workers that are open to anyone",
    ),
    SecuritySetting(
        "proxy.tls_cert_file", f"{_TLS}?cert(ificate)?{_FILE}|(enable|use)?{_TLS}", _PLAIN_HTTP
    ),
    SecuritySetting("proxy.tls_key_file", f"({_TLS}|private)key{_FILE}|keyfile", _PLAIN_HTTP),
    SecuritySetting(
        "proxy.worker_ca_file",
        f"(workers?)?{_TLS}?ca((certs?|bundle){_FILE}|file|path)|(workers?|{_TLS})ca",
        "an https worker is trusted if any of the system's certificate authorities signed for it",
    ),
    SecuritySetting(
        "proxy.store_networks",
        "(store|allowed|trusted)(networks?|cidrs?|ips)",
        "the built-in store answers every process on this machine, and no other machine",
    ),
)


def security_setting(name: str) -> SecuritySetting | None:
    """The setting that a key of this name was probably meant to be."""
    # `{api_key:secret}`, with no space, is one key to YAML.
    name = re.sub(r"^(proxy|disagg)[._-]|[:=].*", "", name.lower())
    letters = re.sub(r"[^a-z0-9]", "", name)
    for setting in _SETTINGS:
        if re.fullmatch(setting.synonyms, letters):
            return setting
    by_key = {setting.key: setting for setting in _SETTINGS}
    return by_key.get(near_miss(name, by_key) or "")
