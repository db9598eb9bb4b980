import json
import os
import sys
from pathlib import Path


def _script():
    path = Path(os.environ["FAKE_TRTLLM"], "script.json")
    return json.loads(path.read_text()) if path.exists() else {}


class cuda:
    @staticmethod
    def device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return _script().get("gpus", len(visible.split(",")) if visible else 8)

    @classmethod
    def set_device(cls, device):
        from tensorrt_llm._fake import record

        assert 0 <= device < cls.device_count(), "invalid device ordinal"
        rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
        record("set_device", rank=rank, gpu=device, mpi="mpi4py.MPI" in sys.modules)


class Tensor:
    __slots__ = ("_array",)

    def __init__(self, array):
        self._array = array

    def __getitem__(self, rows):
        return Tensor(self._array[rows])

    def float(self):
        return Tensor(self._array.astype("float32"))

    def cpu(self):
        return self

    def numpy(self):
        return self._array

    def tolist(self):
        return self._array.tolist()

    def __bool__(self):
        raise RuntimeError("the truth of a tensor is ambiguous")


def from_numpy(array):
    return Tensor(array)
