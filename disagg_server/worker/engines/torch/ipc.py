"""CUDA IPC through the driver's own interface: torch's would have us unpickle a peer's bytes.

Each function needs the thread's CUDA context to be current, and raises OSError.
"""

import ctypes
from dataclasses import dataclass
from functools import cache

import torch

HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * HANDLE_BYTES)]


@dataclass(frozen=True, slots=True)
class DevicePointer:
    """Memory that torch does not own, with what Triton needs of a tensor argument."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def allocation_of(address: int) -> tuple[int, int]:
    """The start and the size of the allocation that holds an address."""
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    _call(
        "cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address)
    )
    return start.value, size.value


def export_handle(start: int) -> bytes:
    handle = _Handle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(start))
    return bytes(handle)


def open_handle(handle: bytes) -> int:
    """Map another process's allocation, and return its start."""
    start = ctypes.c_uint64()
    given = _Handle.from_buffer_copy(handle)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(start), given, _LAZY_ENABLE_PEER_ACCESS)
    return start.value


def close_handle(start: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(start))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function}: {name.value.decode() if name.value else status}")
