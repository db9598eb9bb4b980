"""How each backend spells a role, a prefix cache and a parallelism."""

from disagg_server.planner.manifest.engines.base import Engine
from disagg_server.planner.manifest.engines.sglang import Sglang
from disagg_server.planner.manifest.engines.trtllm import Trtllm
from disagg_server.planner.manifest.engines.vllm import Vllm

ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang, "trtllm": Trtllm}
