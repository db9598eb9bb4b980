"""Which of this machine's GPUs each worker gets, and how much of a GPU that is shared."""

import itertools
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace

from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.plan import WorkerPlan

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LIMIT = "gpu_memory_limit_gib"


def assign_gpus(plans: Sequence[WorkerPlan], environ: Mapping[str, str]) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES for each worker that gets GPUs, by its name.

    TensorRT-LLM workers have theirs to themselves. Torch workers are dealt the rest in turn, and
    run on the CPU if there are none.
    """
    needs = {plan.name: plan.ranks for plan in plans if plan.engine == "trtllm"}
    flexible = [plan.name for plan in plans if plan.engine == "torch"]
    if not needs and not flexible:
        return {}
    if GPU_VARIABLE in environ:
        gpus = _listed(environ[GPU_VARIABLE])
        found = f"{GPU_VARIABLE} lists {len(gpus)}"
    else:
        gpus = [str(index) for index in range(_count_gpus(required=bool(needs)))]
        found = f"nvidia-smi finds {len(gpus)}"
    if sum(needs.values()) > len(gpus):
        shares = ", ".join(f"{count} for {name}" for name, count in needs.items())
        raise StartupError(
            f"the trtllm workers need {sum(needs.values())} GPUs ({shares}), but {found}. "
            "Lower num_instances or the parallel sizes, or use `--engine torch` or `--engine cpu`."
        )
    free = iter(gpus)
    own = {name: ",".join(itertools.islice(free, count)) for name, count in needs.items()}
    return own | dict(zip(flexible, itertools.cycle(list(free) or [""]), strict=False))


def with_memory_limits(plans: Sequence[WorkerPlan], gpus: Mapping[str, str]) -> list[WorkerPlan]:
    """Workers that share a GPU get equal parts of its free memory, less any limits that are set.

    The workers start together, so none of them could tell what the others are about to take.
    """
    shares: dict[str, float] = {}
    for gpu in filter(None, set(gpus.values())):
        limits = {p.name: p.args.get(_LIMIT) for p in plans if gpus.get(p.name) == gpu}
        unset = [name for name, limit in limits.items() if limit is None]
        if len(limits) > 1 and unset:
            taken = sum(limit for limit in limits.values() if isinstance(limit, int | float))
            share = round((_free_gib(gpu) - taken) / len(unset), 2)
            shares |= dict.fromkeys(unset, max(share, 0.01))  # the worker says what does not fit
    return [
        replace(plan, args=plan.args | {_LIMIT: shares[plan.name]}) if plan.name in shares else plan
        for plan in plans
    ]


def _listed(value: str) -> list[str]:
    """Indexes or UUIDs. CUDA reads up to the first entry that is neither, such as -1."""
    entries = (entry.strip() for entry in value.split(","))
    valid = itertools.takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(valid))


def _count_gpus(*, required: bool) -> int:
    try:
        return sum(line.startswith("GPU ") for line in _nvidia_smi("--list-gpus").splitlines())
    except (OSError, subprocess.SubprocessError) as error:
        if not required:
            return 0
        raise StartupError(
            f"the trtllm engine needs NVIDIA GPUs, and nvidia-smi cannot list any: {_why(error)}. "
            f"Name them in {GPU_VARIABLE}, or use `--engine cpu`."
        ) from error


def _free_gib(gpu: str) -> float:
    query = f"--id={gpu}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"
    try:
        return int(_nvidia_smi(*query)) / 1024
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise StartupError(
            f"nvidia-smi cannot tell the free memory of GPU {gpu}, which workers are to share: "
            f"{_why(error)}. Give each worker its part as {_LIMIT}."
        ) from error


def _nvidia_smi(*arguments: str) -> str:
    """We do not ask torch, which takes seconds to import and would stay in the launcher."""
    command = ["nvidia-smi", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


def _why(error: Exception) -> str | None:
    return error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
