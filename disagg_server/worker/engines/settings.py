"""A worker's arguments, from a YAML file in TensorRT-LLM's spelling and from the environment."""

import difflib
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from disagg_server.common.config.models import SECTIONS
from disagg_server.common.config.security import AUTH_KEY, security_setting
from disagg_server.common.config.spelling import with_known_keys
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE
from disagg_server.worker.engines.flags import flag_name, overlay
from disagg_server.worker.engines.sim.speeds import SimSpeeds

log = logging.getLogger(__name__)

GEN_ONLY_VARIABLE = "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY"

Count = Annotated[int, Meta(gt=0)]

_IGNORED_BY = {
    "torch": {"benchmark_gen_only", "sim"},
    "cpu": {"benchmark_gen_only", "sim"},
    "sim": {"benchmark_gen_only", "tokenizer"},
}
# The other engines do not check these: TensorRT-LLM has most of them, and allows more values.
_TORCH_ONLY = (
    "dtype",
    "load_format",
    "max_num_tokens",
    "gpu_memory_limit_gib",
    "kv_cache_config.free_gpu_memory_fraction",
    "kv_transfer.cuda_ipc",
)
# What the engines in this process do anyway, so that asking for it needs no warning.
_ALWAYS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "context_parallel_size": 1,
    "max_beam_width": 1,
    "num_postprocess_workers": 0,
}


class KvCacheConfig(Struct, frozen=True):
    """The `kv_cache_config` section: the KV cache's size, prefix reuse and events."""

    enable_block_reuse: bool = True
    tokens_per_block: Count = 32
    max_tokens: Count | None = None
    free_gpu_memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.9
    event_buffer_max_size: Annotated[int, Meta(ge=0)] = 1024


class CacheTransceiverConfig(Struct, frozen=True):
    """The `cache_transceiver_config` section: the time limit of a KV transfer."""

    kv_transfer_timeout_ms: Count = 60_000


class KvTransfer(Struct, frozen=True):
    """The address at which other workers fetch KV from this one."""

    advertise_host: str | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    cuda_ipc: bool = True


class Settings(Struct, frozen=True):
    """None leaves the choice to the engine."""

    tokenizer: Annotated[str, Meta(min_length=1)] | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    gpu_memory_limit_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None  # for a shared GPU
    max_batch_size: Count | None = None
    max_num_tokens: Count | None = None
    max_seq_len: Annotated[int, Meta(gt=1)] | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()
    internal_request_auth_key: Annotated[str, Meta(min_length=1)] | None = None
    allow_request_chat_template: bool = False
    max_body_bytes: Count = 128 << 20  # the proxy's limit, and room for the token ids it adds
    disagg_cluster: dict[str, Any] | None = None  # checked as the proxy's is, if it is used
    kv_transfer: KvTransfer = KvTransfer()
    sim: SimSpeeds = SimSpeeds()
    benchmark_gen_only: bool = False  # from the environment only


def load_settings(
    path: Path | None,
    engine: str,
    environ: Mapping[str, str],
    flags: Mapping[str, Any] | None = None,
) -> Settings:
    """For an engine that runs in this process. The file is laid over the flags."""
    given, ignored_flags = _sort(flags or {}, engine)
    written, ignored_keys = _sort(read_worker_file(path) if path else {}, engine)
    settings = _convert(overlay(given, written), path, environ)
    if ignored_flags:
        log.warning("The %s engine ignores %s", engine, ", ".join(map(flag_name, ignored_flags)))
    if ignored_keys:
        log.warning("%s: the %s engine ignores %s", path, engine, ", ".join(ignored_keys))
    for key in () if settings.internal_request_auth_key else ignored_keys:
        name = key.partition(" ")[0]
        if security_setting(name.rpartition(".")[2]) is AUTH_KEY:
            log.warning(
                "%s: %s: SECURITY SETTING NOT APPLIED: this worker takes hand-offs from anyone. "
                "The right key is %s, at the top level.",
                path,
                name,
                AUTH_KEY.key,
            )
    return settings


def check_settings(
    values: Mapping[str, Any], path: Path | None, environ: Mapping[str, str]
) -> Settings:
    """For the trtllm engine. Keys that Settings lacks are passed over."""
    return _convert(_without(values, _TORCH_ONLY), path, environ)


def _convert(values: Mapping[str, Any], path: Path | None, environ: Mapping[str, str]) -> Settings:
    values = _without_nulls(values)
    if key := environ.get(AUTH_KEY_VARIABLE):
        values.setdefault("internal_request_auth_key", key)
    values["benchmark_gen_only"] = environ.get(GEN_ONLY_VARIABLE) == "1"
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        raise StartupError(f"{path or 'the flags'}: {where.rstrip('`')}: {problem}") from error


def _sort(values: Mapping[str, Any], engine: str) -> tuple[dict[str, Any], list[str]]:
    """What is left for `engine`, and the keys that it ignores."""
    values = {k: v for k, v in _without_nulls(values).items() if v != _ALWAYS.get(k)}
    ignored = sorted(_IGNORED_BY[engine] & values.keys())
    values = {key: value for key, value in values.items() if key not in ignored}
    foreign = () if engine == "torch" else _TORCH_ONLY
    return _without(values, foreign), [*ignored, *_unknown_keys(values, Settings(), foreign)]


def _without(values: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """`keys` are dotted, as in `kv_transfer.port`."""
    return {
        key: _without(value, keys, f"{key}.") if isinstance(value, dict) and not prefix else value
        for key, value in values.items()
        if f"{prefix}{key}" not in keys
    }


def read_worker_file(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        # Not `str(error)`: it quotes the line, which may hold the key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from error
    if not isinstance(document, dict | None):
        raise StartupError(f"{path}: expected `key: value` lines, such as `max_batch_size: 8`")
    values = {str(key): value for key, value in (document or {}).items()}
    # TensorRT-LLM reads this block too, and knows only its own names for the roles.
    cluster = values.get("disagg_cluster")
    if isinstance(cluster, dict) and isinstance(least := cluster.get("minimal_instances"), dict):
        try:
            cluster["minimal_instances"] = with_known_keys(least, SECTIONS)
        except ValueError as error:
            raise StartupError(f"{path}: disagg_cluster.minimal_instances: {error}.") from None
    return values


def _without_nulls(values: Mapping[Any, Any], blocks: bool = True) -> dict[str, Any]:
    return {
        str(key): _without_nulls(value, False) if blocks and isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def _unknown_keys(
    values: Mapping[str, Any], known: Struct, foreign: Collection[str], prefix: str = ""
) -> Iterator[str]:
    """Those that `known` lacks, and those in `foreign`, which are for another engine."""
    for key, value in values.items():
        if prefix + key in foreign:
            yield prefix + key
        elif key not in known.__struct_fields__:
            near = difflib.get_close_matches(key, known.__struct_fields__, n=1, cutoff=0.85)
            yield f"{prefix}{key} (did you mean {near[0]}?)" if near else prefix + key
        elif isinstance(section := getattr(known, key), Struct) and isinstance(value, dict):
            yield from _unknown_keys(value, section, foreign, f"{prefix}{key}.")
