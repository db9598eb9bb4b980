"""Which of this machine's GPUs each TensorRT-LLM worker gets."""

import itertools
import subprocess
from collections.abc import Mapping, Sequence

from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.plan import WorkerPlan

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"


def assign_gpus(plans: Sequence[WorkerPlan], environ: Mapping[str, str]) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES for each worker that needs GPUs, by its name. No GPU is shared."""
    needs = {plan.name: plan.ranks for plan in plans if plan.engine == "trtllm"}
    if not needs:
        return {}
    if GPU_VARIABLE in environ:
        gpus = _listed(environ[GPU_VARIABLE])
        found = f"{GPU_VARIABLE} lists {len(gpus)}"
    else:
        gpus = [str(index) for index in range(_count_gpus())]
        found = f"nvidia-smi finds {len(gpus)}"
    if sum(needs.values()) > len(gpus):
        shares = ", ".join(f"{count} for {name}" for name, count in needs.items())
        raise StartupError(
            f"the trtllm workers need {sum(needs.values())} GPUs ({shares}), but {found}. "
            "Lower num_instances or the parallel sizes, or use `--engine cpu`."
        )
    free = iter(gpus)
    return {name: ",".join(itertools.islice(free, count)) for name, count in needs.items()}


def _listed(value: str) -> list[str]:
    """Indexes or UUIDs. CUDA reads up to the first entry that is neither, such as -1."""
    entries = (entry.strip() for entry in value.split(","))
    valid = itertools.takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(valid))


def _count_gpus() -> int:
    """Not through torch, which takes seconds to import and would stay in the launcher."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise StartupError(
            f"the trtllm engine needs NVIDIA GPUs, and nvidia-smi cannot list any: {cause}. "
            f"Name them in {GPU_VARIABLE}, or use `--engine cpu`."
        ) from error
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
