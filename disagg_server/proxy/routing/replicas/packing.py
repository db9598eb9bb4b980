"""Packs a prompt's block hashes for a message, and leaves out those that peers have had lately.

Each turn of a conversation repeats the one before, and 90,000 tokens have 45 kB of hashes. So they
are cut into chunks, and a chunk that any process has sent is afterwards named by its last key.
"""

from array import array

from disagg_server.proxy.routing.prompt import BASE_SCOPE, Prompt
from disagg_server.proxy.routing.replicas.messages import PackedPrompt

_CHUNK_BLOCKS = 128
_CHUNK_BYTES = 8 * _CHUNK_BLOCKS
_GENERATION_CHUNKS = 4096  # at most 8 MB, which cover 16 million tokens


class PromptPacker:
    """The chunks of recent messages, in two generations.

    Only the young ones are left out. Peers see the same messages, so they have those in one
    generation or the other.
    """

    def __init__(self) -> None:
        self.lacks_chunks = True  # a peer has left out, or may leave out, some that we never had
        self._young: dict[int, tuple[bytes, bytes]] = {}  # keys and hashes
        self._old: dict[int, tuple[bytes, bytes]] = {}

    def age(self) -> None:
        """Send every chunk once more."""
        self._old, self._young = self._young, {}

    def pack(self, prompt: Prompt) -> PackedPrompt:
        keys, hashes, chunks = prompt.keys, prompt.hashes, []
        for last in keys[_CHUNK_BLOCKS - 1 :: _CHUNK_BLOCKS]:
            if last not in self._young:
                break
            chunks.append(last)
        start = _CHUNK_BLOCKS * len(chunks)
        packed = PackedPrompt(
            chunks,
            array("q", keys[start:]).tobytes(),
            array("q", hashes[start:]).tobytes(),
            prompt.block_tokens,
            prompt.text_bytes,
            None if prompt.scope == BASE_SCOPE else prompt.scope,
        )
        self._remember(packed)
        return packed

    def unpack(self, packed: PackedPrompt, tokens: int) -> Prompt:
        """A prompt whose chunks we lack has no blocks. Raises `ValueError` if it is malformed."""
        keys, hashes = array("q"), array("q")
        for last in packed.chunks:
            chunk = self._young.get(last) or self._old.get(last)
            if chunk is None:
                self.lacks_chunks = True
                return Prompt((), tokens)
            self._young[last] = chunk
            keys.frombytes(chunk[0])
            hashes.frombytes(chunk[1])
        keys.frombytes(packed.keys)
        hashes.frombytes(packed.hashes)
        self._remember(packed)
        scope = packed.scope or BASE_SCOPE
        return Prompt(keys.tolist(), tokens, packed.block_tokens, scope, hashes, packed.text_bytes)

    def _remember(self, packed: PackedPrompt) -> None:
        keys, hashes = packed.keys, packed.hashes
        for end in range(_CHUNK_BYTES, len(keys) + 1, _CHUNK_BYTES):
            start, [last] = end - _CHUNK_BYTES, array("q", keys[end - 8 : end])
            self._young[last] = keys[start:end], hashes[start:end]
        if len(self._young) > _GENERATION_CHUNKS:
            self.age()
