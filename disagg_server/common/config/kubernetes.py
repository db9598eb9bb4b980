"""The `proxy.kubernetes` block: the Services whose pods are the workers."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, FilePath, model_validator

from disagg_server.common.config.fields import AnyCase, Block


def _dns_label(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(
            "must be a bare Kubernetes name: up to 63 lower-case letters, digits and hyphens, "
            "with no domain or port"
        )
    return name


def _not_a_number(name: object) -> object:
    if isinstance(name, int):
        raise ValueError("must be the name of one of the Service's ports, not its number")
    return name


def _expand_home(path: object) -> object:
    return Path(path).expanduser() if isinstance(path, str) and path.startswith("~/") else path


Name = Annotated[str, AfterValidator(_dns_label)]


class KubernetesSettings(Block):
    """Which Services to watch for workers, and how to reach the API server."""

    context_service: Name
    generation_service: Name
    namespace: Name | None = None  # the pod's own, or that of the kubeconfig's context
    port_name: Annotated[Name, BeforeValidator(_not_a_number)] | None = None
    scheme: Annotated[Literal["http", "https"], AnyCase] = "http"
    ip_family: Annotated[Literal["ipv4", "ipv6"], AnyCase] = "ipv4"  # for a pod that has both
    revision_label: str = "disagg-server/revision"  # on the workers' pods
    kubeconfig: Annotated[FilePath, BeforeValidator(_expand_home)] | None = None
    kubeconfig_context: str | None = None

    @model_validator(mode="after")
    def _context_needs_kubeconfig(self) -> Self:
        if self.kubeconfig_context and not self.kubeconfig:
            raise ValueError("has kubeconfig_context, which needs kubeconfig too")
        return self
