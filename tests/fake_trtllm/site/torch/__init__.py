import json
import os
from pathlib import Path


def _script():
    path = Path(os.environ["FAKE_TRTLLM"], "script.json")
    return json.loads(path.read_text()) if path.exists() else {}


class cuda:
    @staticmethod
    def device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return _script().get("gpus", len(visible.split(",")) if visible else 8)


class Tensor:
    __slots__ = ("_array",)

    def __init__(self, array):
        self._array = array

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
