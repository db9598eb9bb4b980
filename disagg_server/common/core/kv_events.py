"""KV cache events in an engine-neutral form."""

from collections.abc import Sequence

import msgspec

# A worker's own hash of a block. Engines and their versions compute it differently, so it is
# only a name by which later events refer to that block.
Label = int | str | bytes


class Stored(msgspec.Struct, frozen=True, gc=False):
    """The worker has cached these consecutive blocks of a prompt."""

    parent: Label | None  # None: the run starts a prompt
    labels: Sequence[Label]
    blocks: Sequence[Sequence[int]]  # the token ids under each label; sizes may differ
    adapter: str | None = None
    salt: str | None = None


class Removed(msgspec.Struct, frozen=True, gc=False):
    """The worker has evicted these blocks."""

    labels: Sequence[Label]


class Cleared(msgspec.Struct, frozen=True, gc=False):
    """Forget the worker's whole cache: it was emptied, or events were lost."""


KvEvent = Stored | Removed | Cleared
