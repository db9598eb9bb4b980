"""From a request to the `Prompt` that routing matches. Nothing made here is sent to a worker."""

import asyncio
import logging
from collections.abc import Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from disagg_server.common.core.fields import BAD_JSON, NULL, encode, is_set, value
from disagg_server.common.core.request import Request
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.proxy.pipeline.media import MediaShrinker, Shrunk
from disagg_server.proxy.routing.prompt import MAX_BLOCKS, Prompt, Scope, block_hashes
from disagg_server.proxy.routing.text_blocks import MAX_BYTES, TextHasher

log = logging.getLogger(__name__)

# Fields that choose a LoRA adapter, and fields that change how a chat's template renders.
_ADAPTER_FIELDS = ("lora_request", "lora_path", "extra_key")
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "documents", "tools")
# Fields whose tokens are not in a prompt's text.
_MEDIA_FIELDS = ("prompt_embeds", "multi_modal_data")
# A longer model, salt or adapter is hashed as it came, and never parsed.
_MAX_NAME_BYTES = 4096
# Token ids are read this many bytes at a time, with a turn for other requests between.
_SLICE_BYTES = 64 * 1024
# Ids that average more than this are padding or huge numbers, which are slow to parse.
_MAX_BYTES_PER_ID = 32
_MAX_TOKENISED_BYTES = 1 << 20
_MAX_TOKENISING = 16
_MEMORY = 0.99
# No one prompt counts for more than this in the calibration.
_MAX_SAMPLE_BYTES, _MAX_TOKENS_PER_BYTE = 4096, 2

_QUOTE = ord('"')
_decode_ids = msgspec.json.Decoder(list[int]).decode


class PromptReader:
    """Hashes a request's prompt into blocks: of tokens if there is a tokenizer, else of bytes."""

    def __init__(self, block_tokens: int) -> None:
        self.tokenizer: HubTokenizer | None = None
        self.base_models: Set[str] = frozenset()  # the workers' names for it, adapters left out
        self._block_tokens = block_tokens
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self._hasher = TextHasher()
        self._media = MediaShrinker()
        self._tokenising = 0
        self._warned = False
        self._tokens_seen, self._bytes_seen = 1.0, 4.0

    async def read(self, request: Request) -> Prompt:
        fields, scope = request.fields, self._scope(request.fields)
        ids = fields.get("prompt_token_ids" if request.chat else "prompt", NULL)
        if memoryview(ids)[0] == ord("[") and request.prompts is None:
            with suppress(*BAD_JSON):  # the worker will say what is wrong with it
                return await self._read_ids(memoryview(ids)[1:-1], scope)
        # Without its closing quote or bracket, so that a longer text starts with the same bytes.
        raw = memoryview(fields.get("messages" if request.chat else "prompt", NULL))[:-1]
        if request.chat:
            text = await self._media.shrink(raw)
        else:
            text = Shrunk(raw, len(raw), raw[0] == _QUOTE)
        only_text = text.only_text and not any(is_set(fields, name) for name in _MEDIA_FIELDS)
        tokenisable = only_text and self._can_tokenise(request)
        if tokenisable and (prompt := await self._tokenise(request, scope)):
            return prompt
        head, size = text.head, text.size
        if request.chat and (before := [fields[n] for n in _TEMPLATE_FIELDS if is_set(fields, n)]):
            size += sum(map(len, before))
            head = memoryview(b"".join(memoryview(part)[:MAX_BYTES] for part in (*before, head)))
        tokens = round(size * self._tokens_seen / self._bytes_seen)
        keys = self._hasher.keys(head, scope.root)
        return Prompt(keys, max(tokens, 1), 0, scope, (), size, only_text)

    def calibrate(self, prompt: Prompt, prompt_tokens: int) -> None:
        """Learn how many tokens a byte of text makes, from a worker's count."""
        if prompt.only_text and prompt.text_bytes:
            weight = min(prompt.text_bytes, _MAX_SAMPLE_BYTES)
            tokens = min(prompt_tokens, _MAX_TOKENS_PER_BYTE * prompt.text_bytes)
            self._tokens_seen = _MEMORY * self._tokens_seen + tokens * weight / prompt.text_bytes
            self._bytes_seen = _MEMORY * self._bytes_seen + weight

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _scope(self, fields: Mapping[str, Any]) -> Scope:
        model, salt = _short(fields, "model"), _short(fields, "cache_salt")
        adapter = {name: _short(fields, name) for name in _ADAPTER_FIELDS if is_set(fields, name)}
        lora = adapter.get("lora_request")
        lora_id = lora.get("lora_int_id") if isinstance(lora, dict) else None
        return Scope.of(
            None if model is None or str(model) in self.base_models else str(model),
            str(salt) if salt else None,
            encode(adapter).decode(errors="replace") if adapter else None,
            None if lora_id is None else str(lora_id),
        )

    async def _read_ids(self, items: memoryview, scope: Scope) -> Prompt:
        """`items` is what stands between the list's brackets."""
        size = self._block_tokens
        hashes: list[int] = []
        rest: list[int] = []
        tokens = start = 0
        end = min(len(items), MAX_BLOCKS * size * _MAX_BYTES_PER_ID)
        while start < end and len(hashes) < MAX_BLOCKS:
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
        return Prompt.of_blocks(hashes, size, tokens, scope)

    def _can_tokenise(self, request: Request) -> bool:
        return (
            self.tokenizer is not None
            and request.size <= _MAX_TOKENISED_BYTES
            and self._tokenising < _MAX_TOKENISING  # a worse route costs less than a wait
            and not is_set(request.fields, "chat_template")  # never run a client's template
        )

    async def _tokenise(self, request: Request, scope: Scope) -> Prompt | None:
        self._tokenising += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._encode, request, scope)
        except Exception as error:  # a template can fail in any way, and no request may for that
            # Only its kind, since a template's message may quote the prompt.
            level = logging.DEBUG if self._warned else logging.WARNING
            log.log(level, "A prompt is routed by its bytes: %s", type(error).__name__)
            self._warned = True
            return None
        finally:
            self._tokenising -= 1

    def _encode(self, request: Request, scope: Scope) -> Prompt:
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
        return Prompt.of_blocks(block_hashes(ids[: MAX_BLOCKS * size], size), size, len(ids), scope)


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """Text parts joined, as the engines join them for a template that expects a string."""
    if isinstance(parts := message.get("content"), list):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def _short(fields: Mapping[str, Any], name: str) -> Any:
    """A field's value, or a digest of one that would take long to parse."""
    raw = fields.get(name)
    if isinstance(raw, msgspec.Raw) and len(raw) > _MAX_NAME_BYTES:
        return xxh3_64_hexdigest(memoryview(raw))
    return value(fields, name)
