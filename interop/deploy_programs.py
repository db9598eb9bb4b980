"""conda-forge's builds of programs that the deployment files need, and that Debian lacks."""

from pathlib import Path

from benchmarks.envs import ensure_conda_env

HELM_VERSION, VALKEY_VERSION = "4.2.0", "9.0.3"


def ensure_helm() -> Path:
    """The folder that has `helm`."""
    return ensure_conda_env(f"helm-{HELM_VERSION}", f"kubernetes-helm={HELM_VERSION}") / "bin"


def ensure_valkey() -> Path:
    """The folder that has `valkey-server`."""
    return ensure_conda_env(f"valkey-{VALKEY_VERSION}", f"valkey-server={VALKEY_VERSION}") / "bin"
