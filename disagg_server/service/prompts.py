"""From a request to the `Prompt` that routing matches. Nothing made here is sent to a worker."""

import asyncio
import logging
import re
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import msgspec
from xxhash import xxh3_64_hexdigest

from disagg_server.core.fields import BAD_JSON, NULL, encode, is_set, value
from disagg_server.core.request import Request, has_media
from disagg_server.routing.prompt import MAX_BLOCKS, MAX_BYTES, Prompt, block_hashes, root_key

log = logging.getLogger(__name__)

# Fields that choose an adapter, and fields that change what a chat's template makes of it.
_ADAPTER_FIELDS = ("lora_request", "lora_path", "extra_key")
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "documents", "tools")
# Token ids are read this many bytes at a time, with a turn for other requests between.
_SLICE_BYTES = 256 * 1024
_MAX_TOKENISED_BYTES = 1 << 20
_MAX_TOKENISING = 16
# Inline media takes the place of this many bytes of text, which is about what it costs to prefill.
_MEDIA_BYTES = 2048
_MEMORY = 0.99

_decode_ids = msgspec.json.Decoder(list[int]).decode
_find_media = re.compile(rb'"data:[\w/+.-]+;base64,').search


class Tokenizer(Protocol):
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def render_chat(
        self, messages: Any, *, add_generation_prompt: bool, template: None, variables: Any
    ) -> str: ...


class PromptReader:
    def __init__(self, block_tokens: int) -> None:
        self.tokenizer: Tokenizer | None = None
        self.base_models: Set[str] = frozenset()  # the workers' names for it, adapters left out
        self._block_tokens = block_tokens
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self._tokenising = 0
        self._warned = False
        self._tokens_seen, self._bytes_seen = 1.0, 4.0

    async def read(self, request: Request) -> Prompt:
        fields, root = request.fields, self._root(request)
        ids = fields.get("prompt_token_ids" if request.chat else "prompt", NULL)
        if memoryview(ids)[0] == ord("[") and request.prompts is None:
            try:
                return await self._read_ids(memoryview(ids)[1:-1], root)
            except BAD_JSON:
                pass  # the worker will say what is wrong with it
        elif self._can_tokenise(request) and (prompt := await self._tokenise(request, root)):
            return prompt
        return self._read_text(request, root)

    def calibrate(self, prompt: Prompt, prompt_tokens: int) -> None:
        """Learn how many tokens a byte of text makes, from a worker's count."""
        if prompt.text_bytes:
            self._tokens_seen = _MEMORY * self._tokens_seen + prompt_tokens
            self._bytes_seen = _MEMORY * self._bytes_seen + prompt.text_bytes

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _root(self, request: Request) -> int:
        fields = request.fields
        model, salt = value(fields, "model"), value(fields, "cache_salt")
        adapter = [fields[name] for name in _ADAPTER_FIELDS if is_set(fields, name)]
        return root_key(
            None if model is None or str(model) in self.base_models else str(model),
            str(salt) if salt else None,
            encode(adapter) if adapter else b"",
        )

    async def _read_ids(self, items: memoryview, root: int) -> Prompt:
        """`items` is what stands between the list's brackets."""
        size = self._block_tokens
        hashes: list[int] = []
        rest: list[int] = []
        tokens = start = 0
        while start < len(items) and len(hashes) < MAX_BLOCKS:
            if start:
                await asyncio.sleep(0)
            piece = bytes(items[start : start + _SLICE_BYTES])
            if start + len(piece) < len(items):
                piece = piece.rpartition(b",")[0] or piece
            start += len(piece) + 1
            ids = _decode_ids(b"[%b]" % piece)
            tokens += len(ids)
            ids[:0] = rest
            hashes += block_hashes(ids, size)
            rest = ids[len(ids) - len(ids) % size :]
        # Past what is indexed, the count need only be near.
        tokens += tokens * max(len(items) - start, 0) // max(start, 1)
        return Prompt.of_blocks(hashes, size, tokens, root)

    def _read_text(self, request: Request, root: int) -> Prompt:
        fields = request.fields
        # Without its closing quote or bracket, so that a longer text starts with the same bytes.
        text = memoryview(fields.get("messages" if request.chat else "prompt", NULL))[:-1]
        size = len(text)
        if request.chat:
            head, size = _shrink_media(text)
            if before := [fields[name] for name in _TEMPLATE_FIELDS if is_set(fields, name)]:
                size += sum(map(len, before))
                head = memoryview(
                    b"".join(memoryview(part)[:MAX_BYTES] for part in (*before, head))
                )
            text = head
        tokens = round(size * self._tokens_seen / self._bytes_seen)
        return Prompt.of_text(text, size, max(tokens, 1), root)

    def _can_tokenise(self, request: Request) -> bool:
        return (
            self.tokenizer is not None
            and request.size <= _MAX_TOKENISED_BYTES
            and self._tokenising < _MAX_TOKENISING  # routing worse beats queueing for it
            and request.prompts is None
            and not is_set(request.fields, "chat_template")  # we run no client's program
            and not (request.chat and has_media(request.fields["messages"]))
        )

    async def _tokenise(self, request: Request, root: int) -> Prompt | None:
        self._tokenising += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._encode, request, root)
        except Exception as error:  # a template can fail in any way, and no request may for that
            # Only its kind, since a template's message may quote the prompt.
            level = logging.DEBUG if self._warned else logging.WARNING
            log.log(level, "A prompt is routed by its bytes: %s", type(error).__name__)
            self._warned = True
            return None
        finally:
            self._tokenising -= 1

    def _encode(self, request: Request, root: int) -> Prompt:
        assert self.tokenizer is not None
        fields, special = request.fields, value(request.fields, "add_special_tokens")
        if request.chat:
            variables = {name: value(fields, name) for name in ("tools", "documents")}
            text = self.tokenizer.render_chat(
                [_with_plain_content(message) for message in value(fields, "messages")],
                add_generation_prompt=value(fields, "add_generation_prompt") is not False,
                template=None,
                variables=(value(fields, "chat_template_kwargs") or {}) | variables,
            )
        else:
            text = value(fields, "prompt")
        special = not request.chat if special is None else bool(special)
        ids = self.tokenizer.encode(text, add_special_tokens=special)
        size = self._block_tokens
        return Prompt.of_blocks(block_hashes(ids[: MAX_BLOCKS * size], size), size, len(ids), root)


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """Text parts joined, as the engines join them for a template that expects a string."""
    if isinstance(parts := message.get("content"), list):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def _shrink_media(text: memoryview) -> tuple[memoryview, int]:
    """The start of a chat with a digest for each inline image or sound, and its size like that."""
    pieces: list[bytes | memoryview] = []
    start = size = 0
    while size < MAX_BYTES and (found := _find_media(text, start, start + MAX_BYTES)):
        data = bytes(text[found.end() : found.end() + 16 * MAX_BYTES])
        length = data.find(b'"') if b'"' in data else len(data)
        digest = xxh3_64_hexdigest(memoryview(data)[:length]).encode()
        pieces += text[start : found.end()], digest * (_MEDIA_BYTES // len(digest))
        size += found.end() - start + _MEDIA_BYTES
        start = found.end() + length
    if not pieces:
        return text, len(text)
    head = b"".join((*pieces, text[start : start + MAX_BYTES]))
    return memoryview(head), size + len(text) - start
