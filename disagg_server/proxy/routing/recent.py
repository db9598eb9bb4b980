"""The prompts lately sent to a worker, which say where in the index its KV events belong.

An event may leave out the salt or the adapter, never says what clients call the model, and may
follow a block that was stored before we subscribed. An ambiguous event is not indexed.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import chain as flatten
from typing import NamedTuple

from disagg_server.common.core.kv_events import Stored
from disagg_server.proxy.routing.prompt import Prompt, Scope, block_hashes, chain

_MAX_PROMPTS = 16
# For this many prompts after one with a salt or adapter, an event that names none may be its.
_DOUBT_PROMPTS = 1024
_HASH_BYTES = 8


class _Sent(NamedTuple):
    scope: Scope
    hashes: bytes  # packed: a tenth of the size of a `Prompt`, and quick to search


class RecentPrompts:
    """One worker's latest prompts, matched against its KV events to find their scope and parent."""

    def __init__(self, max_blocks: int, block_tokens: int) -> None:
        self.max_blocks = max_blocks
        self._block_tokens = block_tokens
        self._prompts: deque[_Sent] = deque()  # oldest first
        self._bytes = 0
        self._count = 0
        self._doubt_salt_until = self._doubt_adapter_until = 0  # by `_count`
        # Once a worker has named a salt or adapter, its events that name none really have none.
        self._names_salts = self._names_adapters = False

    def add(self, prompt: Prompt) -> None:
        self._count += 1
        if prompt.scope.salt is not None:
            self._doubt_salt_until = self._count + _DOUBT_PROMPTS
        if prompt.scope.adapter is not None:
            self._doubt_adapter_until = self._count + _DOUBT_PROMPTS
        if not prompt.hashes:
            return
        prompts, hashes = self._prompts, _pack(prompt.hashes)
        self._bytes += len(hashes)
        max_bytes = self.max_blocks * _HASH_BYTES
        while prompts and (len(prompts) >= _MAX_PROMPTS or self._bytes > max_bytes):
            self._bytes -= len(prompts.popleft().hashes)
        prompts.append(_Sent(prompt.scope, hashes))

    def root_of(self, event: Stored) -> int | None:
        """The key before an event that starts a prompt."""
        self._names_salts |= event.salt is not None
        self._names_adapters |= event.adapter is not None
        named, hashes = Scope.of(event.adapter, event.salt), self._hashes(event)
        roots = {
            sent.scope.root
            for sent in self._prompts
            if hashes and _overlap(sent.hashes, hashes) and self._may_start(sent.scope, named)
        }
        if roots:
            return roots.pop() if len(roots) == 1 else None
        # It is of a prompt that we do not recall, so trust the salt and adapter that it names.
        in_doubt = (not self._names_salts and self._count < self._doubt_salt_until) or (
            not self._names_adapters and self._count < self._doubt_adapter_until
        )
        return None if in_doubt else named.root

    def parent_of(self, event: Stored) -> int | None:
        """The key before an event whose parent was never announced to us."""
        named, hashes = Scope.of(event.adapter, event.salt), self._hashes(event)
        start, places = hashes[: 2 * _HASH_BYTES], set()
        for scope, sent in self._prompts if hashes else ():
            at = sent.find(start, _HASH_BYTES)
            if at < 0 or _contradicts(scope, named):
                continue
            if sent.find(start, at + _HASH_BYTES) >= 0:
                return None
            if at % _HASH_BYTES == 0 and _overlap(sent[at:], hashes):
                places.add((scope.root, sent[:at]))
        if len(places) != 1:
            return None
        root, before = places.pop()
        return chain(root, array("q", before))[-1]

    def _may_start(self, scope: Scope, named: Scope) -> bool:
        return not (
            _contradicts(scope, named)
            or (self._names_salts and scope.salt != named.salt)
            or (self._names_adapters and named.model is None and scope.adapter is not None)
        )

    def _hashes(self, event: Stored) -> bytes:
        tokens = flatten.from_iterable(event.blocks)
        return _pack(block_hashes(tokens, self._block_tokens))


def _contradicts(scope: Scope, named: Scope) -> bool:
    """An event's adapter is a request's `model` to vLLM, and its LoRA id to TensorRT-LLM."""
    adapters = (None, scope.model, scope.adapter)
    return named.salt not in (None, scope.salt) or named.model not in adapters


def _overlap(prompt: bytes, event: bytes) -> bool:
    """An event may stop short of a prompt's end, or run on into the answer."""
    return prompt.startswith(event) or event.startswith(prompt)


def _pack(hashes: Sequence[int]) -> bytes:
    return array("q", hashes).tobytes()
