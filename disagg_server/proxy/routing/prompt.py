"""A prompt as routing sees it: a key for each block, hashed together with all blocks before it."""

from collections.abc import Iterable, Sequence
from typing import Self

import msgspec
from xxhash import xxh3_64_intdigest

from disagg_server.proxy.routing.text_blocks import EDGES, KEY_MASK

# Only this many blocks of tokens are indexed, which bounds what one prompt can cost the event loop.
MAX_BLOCKS = 4096


class Scope(msgspec.Struct, frozen=True, gc=False):
    """The model, cache salt and adapter. Prompts match only within one scope.

    All are digests, since a client decides their length.
    """

    root: int  # what a prompt's keys start from
    model: int | None  # None for the workers' base model
    salt: int | None
    adapter: int | None  # one that is chosen by other fields than `model`

    @classmethod
    def of(
        cls,
        model: str | None = None,
        salt: str | None = None,
        adapter: str | None = None,
        adapter_id: str | None = None,
    ) -> Self:
        """`adapter` is all that chooses one, and `adapter_id` what KV events would call it."""
        parts = _digest(model), _digest(salt), _digest(adapter)
        root = xxh3_64_intdigest(repr(parts).encode()) >> 1
        return cls(root, parts[0], parts[1], _digest(adapter_id or adapter))


def _digest(name: str | None) -> int | None:
    return None if name is None else xxh3_64_intdigest(name.encode(errors="replace"))


BASE_SCOPE = Scope.of()


def block_hashes(tokens: Iterable[int], block_tokens: int) -> list[int]:
    """One for each whole block. Python's hash of a tuple of integers is the same in any process."""
    return list(map(hash, zip(*[iter(tokens)] * block_tokens, strict=False)))


def chain(parent: int, hashes: Iterable[int]) -> list[int]:
    return [parent := hash((parent, block)) & KEY_MASK for block in hashes]


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """A prompt's length, and the chained hashes of its blocks: of tokens, or else of bytes."""

    keys: Sequence[int]
    tokens: int  # an estimate, for text
    block_tokens: int = 0  # 0 for text
    scope: Scope = BASE_SCOPE
    hashes: Sequence[int] = ()  # of each block of tokens alone
    text_bytes: int = 0
    only_text: bool = False  # it has no media, so its bytes predict its tokens

    @classmethod
    def of_blocks(
        cls, hashes: Sequence[int], block_tokens: int, tokens: int, scope: Scope = BASE_SCOPE
    ) -> Self:
        """From `block_hashes`, or from any ids that are equal where blocks are, as in a trace."""
        hashes = hashes[:MAX_BLOCKS]
        return cls(chain(scope.root, hashes), tokens, block_tokens, scope, hashes)

    def tokens_in(self, blocks: int) -> int:
        """How many tokens the first `blocks` hold. A worker always computes the last token."""
        if self.block_tokens:
            return min(blocks * self.block_tokens, self.tokens - 1)
        size = EDGES[min(blocks, len(EDGES) - 1)]  # another replica's prompt may have more
        return min(size * self.tokens // max(self.text_bytes, 1), self.tokens - 1)
