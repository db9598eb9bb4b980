"""Moves a prompt's KV cache between two torch workers. It follows the `Grant` of kv/transfer.py.

    context -> generation   `Offer`; if that has a CUDA IPC handle, each token's slot as an int32
    generation -> context   `Pull`, once it has blocks, and has copied through the handle if it can
    context -> generation   after a copy, one byte to say that it held the blocks all that time;
                            otherwise the KV cache as raw bytes, token by token

The generation worker does the copy, so a context worker never writes to another's memory. If the
context worker dies or gives up meanwhile, the last byte never comes and the copy is discarded.
"""

import asyncio
import ipaddress
import logging
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
import numpy as np
import torch
from msgspec import Meta
from numpy.typing import NDArray

from disagg_server.worker.engine import Count, Positive
from disagg_server.worker.engines.torch import ipc
from disagg_server.worker.engines.torch.batch import slots_of
from disagg_server.worker.engines.torch.layers import ops_for
from disagg_server.worker.engines.torch.sampling import to_device
from disagg_server.worker.engines.torch.sequence import Sequence
from disagg_server.worker.kv.transfer import frame, read_frame

log = logging.getLogger(__name__)

T = TypeVar("T")
Slots = NDArray[np.int32]

PIECE_BYTES = 8 << 20  # of one copy between the device and a socket
STILL_HELD = b"\x01"


class SharedCache(msgspec.Struct, frozen=True):
    """How another process on this machine maps a worker's KV cache."""

    handle: Annotated[bytes, Meta(min_length=ipc.HANDLE_BYTES, max_length=ipc.HANDLE_BYTES)]
    offset: Annotated[int, Meta(ge=0, multiple_of=16)]  # within the allocation
    num_slots: Positive


class Offer(msgspec.Struct, frozen=True):
    """What the context worker can do, beside sending the KV cache."""

    shared: SharedCache | None


class Pull(msgspec.Struct, frozen=True):
    """What the generation worker wants."""

    send_from: Count | None  # the first token that it lacks; None if it has copied them


class KvTransport:
    """Both ends of a transfer. Copies have a thread and a stream, so they wait for no step."""

    def __init__(self, cache: torch.Tensor, tokens_per_block: int, use_ipc: bool) -> None:
        self._cache = cache
        self._tokens_per_block = tokens_per_block
        self._bytes_per_token: int = cache[:, :, 0].nbytes
        self._stream = torch.cuda.Stream(priority=-1) if cache.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "kv-transfer", initializer=self._enter_stream)
        self._shared: SharedCache | None = None
        # Where each peer's cache is mapped; None if it cannot be. Only the thread uses it.
        self._mapped: dict[SharedCache, int | None] = {}
        self._watchers: dict[SharedCache, asyncio.Task[None]] = {}
        self.bytes_received = Counter(ipc=0, tcp=0)
        if cache.is_cuda and use_ipc:
            self._thread.submit(self._share).result()

    async def aclose(self) -> None:
        for task in (watchers := list(self._watchers.values())):
            task.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def send(
        self, slots: Slots, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        shared = self._shared if _is_local(writer) else None
        writer.write(frame(Offer(shared)) + (slots.astype("<i4").tobytes() if shared else b""))
        pull = msgspec.json.decode(await read_frame(reader), type=Pull)
        if pull.send_from is None:
            writer.write(STILL_HELD)
            return
        for piece in self._pieces(slots[pull.send_from :]):
            writer.write(await self._in_thread(self._read, piece))
            await writer.drain()

    async def receive(
        self,
        sequence: Sequence,
        reserve: Callable[[], Awaitable[bool]],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """Fill the blocks that `reserve` gives a sequence, past those that were cached.

        Does nothing if that returns False. Raises OSError, EOFError or ValueError.
        """
        length = len(sequence.tokens)
        shared = msgspec.json.decode(await read_frame(reader), type=Offer).shared
        theirs = np.frombuffer(await reader.readexactly(4 * length if shared else 0), "<i4")
        if not await reserve():
            return
        start = sequence.num_computed
        ours = slots_of(sequence.blocks, start, length, self._tokens_per_block)
        copied = False
        if shared and self._shared:
            try:
                copied = await self._in_thread(self._copy, shared, theirs[start:], ours)
            finally:
                self._unmap_when_gone(shared, writer.get_extra_info("peername")[:2])
        writer.write(frame(Pull(None if copied else start)))
        if copied:
            await reader.readexactly(len(STILL_HELD))
        else:
            for piece in self._pieces(ours):
                data = await reader.readexactly(len(piece) * self._bytes_per_token)
                await self._in_thread(self._write, piece, data)
        self.bytes_received["ipc" if copied else "tcp"] += len(ours) * self._bytes_per_token

    def _pieces(self, slots: Slots) -> Iterator[Slots]:
        step = max(1, PIECE_BYTES // self._bytes_per_token)
        return (slots[start : start + step] for start in range(0, len(slots), step))

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        """Even if cancelled, this waits for the work, because the caller then frees its blocks."""
        done = asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            await asyncio.wait([done])
            raise

    def _unmap_when_gone(self, shared: SharedCache, address: tuple[str, int]) -> None:
        """A mapping keeps a dead worker's memory allocated, so its successor would not fit."""

        async def watch() -> None:
            with suppress(ConnectionRefusedError):
                while True:
                    # The peer closes an idle connection after its transfer timeout, or by dying.
                    with suppress(ConnectionResetError, TimeoutError):
                        reader, writer = await asyncio.open_connection(*address)
                        with closing(writer):
                            await reader.read(1)
                    await asyncio.sleep(0.05)
            del self._watchers[shared]
            await self._in_thread(self._unmap, shared)

        if shared not in self._watchers and shared != self._shared:
            self._watchers[shared] = asyncio.create_task(watch())

    # The rest runs in the thread.

    def _enter_stream(self) -> None:
        if self._stream:
            torch.cuda.set_stream(self._stream)
            torch.cuda.synchronize()  # which also makes the CUDA context current

    def _share(self) -> None:
        address = self._cache.data_ptr()
        try:
            start, _ = ipc.allocation_of(address)
            shared = SharedCache(ipc.export_handle(start), address - start, self._cache.shape[2])
        except OSError as error:
            log.warning("CUDA IPC is not available (%s), so KV cache goes over TCP", error)
            return
        self._shared = shared
        self._mapped[shared] = start  # a process cannot open its own handle
        first = np.zeros(1, np.int32)
        self._copy(shared, first, first)  # compiles the kernel

    def _copy(self, shared: SharedCache, theirs: Slots, ours: Slots) -> bool:
        """False if the peer's cache cannot be mapped."""
        if shared not in self._mapped:
            try:
                self._mapped[shared] = ipc.open_handle(shared.handle)
            except OSError as error:
                log.warning("Cannot map a context worker's KV cache (%s): using TCP", error)
                self._mapped[shared] = None
        if (start := self._mapped[shared]) is None:
            return False
        if len(ours):
            # A read out of bounds would end this process's CUDA context.
            end = shared.offset + shared.num_slots * self._bytes_per_token
            inside = theirs.min() >= 0 and theirs.max() < shared.num_slots
            if not inside or end > ipc.allocation_of(start)[1]:
                raise ValueError("the offered slots are outside the offered memory")
            cache = self._cache
            source = ipc.DevicePointer(start + shared.offset, cache.dtype)
            slots = to_device(np.stack([theirs, ours], axis=1), torch.int32, cache.device)
            ops_for(cache.device).copy_slots(source, shared.num_slots, cache, slots)
            torch.cuda.current_stream().synchronize()
        return True

    def _unmap(self, shared: SharedCache) -> None:
        if (start := self._mapped.pop(shared, None)) is not None:
            ipc.close_handle(start)

    def _read(self, slots: Slots) -> bytes:
        index = to_device(slots, torch.int64, self._cache.device)
        by_token = self._cache.index_select(2, index).permute(2, 0, 1, 3, 4).contiguous()
        return bytes(by_token.view(torch.uint8).cpu().numpy().data)

    def _write(self, slots: Slots, data: bytes) -> None:
        cache = self._cache
        by_token = torch.frombuffer(bytearray(data), dtype=cache.dtype).to(cache.device)
        values = by_token.view(len(slots), *cache[:, :, 0].shape).permute(1, 2, 0, 3, 4)
        cache.index_copy_(2, to_device(slots, torch.int64, cache.device), values)
        if self._stream:
            self._stream.synchronize()


@dataclass(frozen=True, slots=True)
class HeldBlocks:
    """The blocks of a hand-off, from the end of its prefill until it is claimed or expires."""

    transport: KvTransport
    blocks: "array[int]"
    slots: Slots
    free: Callable[["array[int]"], None]

    async def send(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self.transport.send(self.slots, reader, writer)

    def release(self) -> None:
        self.free(self.blocks)


def _is_local(writer: asyncio.StreamWriter) -> bool:
    own, peer = (writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
    return bool(own == peer) or ipaddress.ip_address(peer).is_loopback
