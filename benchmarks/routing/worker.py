"""The worker that the routing figures simulate: our torch engine, as profiled on one H200."""

from pathlib import Path

from disagg_server.planner.profile.file import read_profile
from disagg_server.planner.simulator.curves import Curves

SAMPLES = Path(__file__).parents[2] / "samples"
PROFILE = SAMPLES / "h200-llama-8b.profile.json"


def gpu_worker() -> Curves:
    return Curves(PROFILE.name, read_profile(PROFILE))


def cache_sizes() -> tuple[int, int]:
    """In tokens: the KV cache that the card holds, and a larger one, as with offloading."""
    return gpu_worker().cache_tokens, 4_000_000
