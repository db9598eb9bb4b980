"""Runs steps on the device. It owns the KV cache and the CUDA graphs."""

import asyncio
import logging
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from disagg_server import __version__
from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engine import EngineInfo, Request, Sampling, Token
from disagg_server.worker.engines.memory import GIB, require_main_memory
from disagg_server.worker.engines.sequence import FEATURES
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.engines.torch import sampling
from disagg_server.worker.engines.torch.batch import BatchBuffer, Shape
from disagg_server.worker.engines.torch.layers import ops_for
from disagg_server.worker.engines.torch.model import Model, does_not_fit, free_gpu_bytes
from disagg_server.worker.engines.torch.sequence import Chunk, Sequence

log = logging.getLogger(__name__)

T = TypeVar("T")

# The defaults of max_batch_size and max_num_tokens.
GPU_LIMITS, CPU_LIMITS = (256, 8192), (32, 256)
CPU_CACHE_BYTES = GIB
LEAST_CACHE_TOKENS = 1024  # a GPU with room for fewer is reported as too small

# The sizes that get a CUDA graph. A larger step takes longer to compute than to launch.
DECODE_GRAPHS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
MIXED_GRAPHS = (32, *range(64, 512, 64), *range(512, 1025, 128))


class Step(NamedTuple):
    """A step that has been queued on the device."""

    chunks: list[Chunk]
    sampled: list[Sequence]
    done: torch.cuda.Event | None
    read: Callable[[], list[Token]]


class Runner:
    """Making one sizes the KV cache and captures the graphs, which takes seconds."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self._on_gpu = model.device.type == "cuda"
        self.runs_ahead = self._on_gpu  # whether the host is free to prepare a step during another
        config, size = model.config, settings.kv_cache_config.tokens_per_block
        batch_size, num_tokens = GPU_LIMITS if self._on_gpu else CPU_LIMITS
        self.max_num_tokens = settings.max_num_tokens or max(
            num_tokens, settings.max_batch_size or 0
        )
        limit = config.max_position_embeddings
        if (settings.max_seq_len or 0) > limit:
            log.warning("max_seq_len is cut to the model's limit of %d", limit)
        self.info = EngineInfo(
            name="torch",
            simulated=False,
            vocab_size=config.vocab_size,
            max_seq_len=min(limit, settings.max_seq_len or limit),
            max_batch_size=min(settings.max_batch_size or batch_size, self.max_num_tokens),
            tokens_per_block=size,
            context_endpoint="",
            features=FEATURES | sampling.FEATURES,
            hidden_size=config.hidden_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            version=__version__,
            backend="torch",
        )
        *_, kv_heads, head_dim = model.cache_shape(1)
        group = config.num_attention_heads // kv_heads
        self._buffer = BatchBuffer(
            model.device,
            size,
            ops_for(model.device).tile_queries(group, head_dim, model.dtype),
            self.info.max_batch_size,
            self.max_num_tokens,
            self.info.max_seq_len,
        )
        self._sampler = sampling.Sampler(model.device, self.info.max_batch_size)
        self._thread = ThreadPoolExecutor(1, "model")
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}

        self.num_blocks = self._count_blocks(settings)
        self.cache = self._new_cache(self.num_blocks)
        room = (self.num_blocks - 1) * size  # the scheduler keeps a block spare
        if room < self.info.max_seq_len:
            log.warning("max_seq_len is cut to %d tokens, which the KV cache can hold", room)
            self.info = replace(self.info, max_seq_len=room)
        if self._on_gpu:
            self._capture_graphs()
        log.info(
            "On %s in %s: %.2f GiB of weights, and %.2f GiB of KV cache for %d tokens",
            torch.cuda.get_device_name() if self._on_gpu else "the CPU",
            str(model.dtype).removeprefix("torch."),
            model.weight_bytes / GIB,
            self.cache.nbytes / GIB,
            self.num_blocks * size,
        )

    async def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """Queue a step's forward pass, and return its hidden states. Put one-token chunks first."""
        shape = self._shape_for(chunks)
        return await self._call(shape in self._graphs, self._forward, chunks, shape)

    async def sample(self, chunks: list[Chunk], hidden: torch.Tensor) -> Step:
        """Queue the choice of a token for each sequence that the step computes to its end."""
        return await self._call(self._on_gpu, self._sample, chunks, hidden)

    async def tokens_of(self, step: Step) -> list[Token]:
        """Wait for the device. There is a token for each of `step.sampled`."""
        if step.done is not None:
            await self._call(False, step.done.synchronize)
        return step.read()

    async def _call(self, is_quick: bool, work: Callable[..., T], *args: object) -> T:
        # In a thread, quick work would wait for the GIL while the frontends send tokens.
        if is_quick:
            return work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    def _shape_for(self, chunks: list[Chunk]) -> Shape:
        exact = self._buffer.exact_shape(chunks)
        for shape in self._graphs:
            if shape.tokens >= exact.tokens and shape.prefill_tiles >= exact.prefill_tiles:
                return shape
        return exact

    def _forward(self, chunks: list[Chunk], shape: Shape) -> torch.Tensor:
        self._buffer.fill(chunks, shape)
        if shape not in self._graphs:
            return self._compute(shape)
        graph, hidden = self._graphs[shape]
        graph.replay()
        return hidden

    def _compute(self, shape: Shape) -> torch.Tensor:
        batch = self._buffer.view(shape)
        pending = self._sampler.last_ids[(~batch.tokens).clamp_min(0)]
        tokens = torch.where(batch.tokens < 0, pending, batch.tokens)
        return self.model.hidden_states(tokens, batch, self.cache)

    def _sample(self, chunks: list[Chunk], hidden: torch.Tensor) -> Step:
        ends = accumulate(end - start for _, start, end in chunks)
        last_rows = {
            chunk.sequence: row - 1
            for chunk, row in zip(chunks, ends, strict=True)
            if chunk.end == len(chunk.sequence.tokens) and not chunk.sequence.retired
        }
        sampled = list(last_rows)
        read: Callable[[], list[Token]] = list
        if sampled:
            rows = sampling.to_device(list(last_rows.values()), torch.int64, self.model.device)
            read = self._sampler.sample(self.model.logits(hidden[rows]), sampled)
        for index, sequence in enumerate(sampled):
            sequence.pending = index
        done = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Step(chunks, sampled, done, read)

    def _new_cache(self, num_blocks: int) -> torch.Tensor:
        shape = self.model.cache_shape(num_blocks * self.info.tokens_per_block)
        return torch.zeros(shape, dtype=self.model.dtype, device=self.model.device)

    def _count_blocks(self, settings: Settings) -> int:
        config, per_token = settings.kv_cache_config, self.model.kv_bytes_per_token
        if self._on_gpu:
            room = self._cache_bytes(settings) // per_token
            tokens = min(room, config.max_tokens or room)
        else:
            tokens = config.max_tokens or CPU_CACHE_BYTES // per_token
            needs = {"the weights": self.model.weight_bytes, "the KV cache": tokens * per_token}
            require_main_memory(needs, "Lower kv_cache_config.max_tokens.")
        if tokens < 2 * config.tokens_per_block:
            raise StartupError(
                f"the KV cache must hold two blocks of {config.tokens_per_block} tokens, and has "
                f"room for {tokens} tokens. Raise kv_cache_config.max_tokens."
            )
        return tokens // config.tokens_per_block

    def _cache_bytes(self, settings: Settings) -> int:
        """A share of what is free while the largest step runs."""
        torch.cuda.empty_cache()
        weights = f"its weights take {self.model.weight_bytes / GIB:.1f} GiB"
        free = free_gpu_bytes(settings)
        try:
            self._run_largest_step()
        except torch.OutOfMemoryError:
            needs = f"{weights}, a step of max_num_tokens={self.max_num_tokens} needs more"
            raise does_not_fit(needs, free, settings) from None
        left = free_gpu_bytes(settings)
        size = int(left * settings.kv_cache_config.free_gpu_memory_fraction)
        if size < (least := LEAST_CACHE_TOKENS * self.model.kv_bytes_per_token):
            needs = (
                f"{weights}, a step needs {(free - left) / GIB:.1f} GiB more, "
                f"the smallest KV cache {least / GIB:.2f} GiB"
            )
            raise does_not_fit(needs, free, settings)
        return size

    def _run_largest_step(self) -> None:
        """With the sampling options that take the most memory. It also compiles the kernels."""
        info = self.info
        self.cache = self._new_cache(1)
        rest = self.max_num_tokens - info.max_batch_size + 1
        lengths = [*[1] * (info.max_batch_size - 1), rest]
        chunks = []
        for length in lengths:
            request = Request([0] * length, Sampling(top_p=0.5, min_p=0.1, logprobs=1))
            sequence = Sequence(request, info, frozenset())
            sequence.blocks = array("i", [0] * -(-length // info.tokens_per_block))
            chunks.append(Chunk(sequence, 0, length))
        self._sample(chunks, self._forward(chunks, self._buffer.exact_shape(chunks)))
        torch.cuda.synchronize()

    def _capture_graphs(self) -> None:
        """`_shape_for` takes the first that fits, so decode-only graphs come first."""
        sizes = {min(size, self.info.max_batch_size) for size in DECODE_GRAPHS}
        shapes = [Shape(size, size, 0) for size in sorted(sizes)]
        sizes = {min(size, self.max_num_tokens) for size in MIXED_GRAPHS}
        shapes += [self._buffer.any_batch_of(size) for size in sorted(sizes)]
        pool, graphs = torch.cuda.graph_pool_handle(), {}
        # Largest first, so that the others fit in the memory that it took.
        for shape in sorted(shapes, reverse=True):
            self._buffer.fill([], shape)
            self._compute(shape)  # a kernel cannot be compiled in a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                graphs[shape] = graph, self._compute(shape)
        self._graphs = {shape: graphs[shape] for shape in shapes}
