"""A checkpoint's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.files import (
    CHAT_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    read_json,
)


class TemplateFailed(Exception):
    """The model has no chat template, or it could not render these messages."""


class HubTokenizer:
    """A Hugging Face tokenizer with its chat templates. It is thread-safe."""

    def __init__(self, folder: Path) -> None:
        from disagg_server.common.tokenizer.jinja import sandbox

        self.path = folder / TOKENIZER
        self._tokenizer = _load(self.path)
        path = folder / TOKENIZER_CONFIG
        config = read_json(path, dict[str, Any]) if path.is_file() else {}
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._jinja = sandbox()
        try:
            self._templates = {
                name: self._jinja.from_string(source)
                for name, source in _template_sources(folder, config).items()
                if source and name in ("default", "tool_use")
            }
        except Exception as error:  # the config may hold anything in a template's place
            raise StartupError(f"cannot use the chat template in {folder}: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # In tokenizers 0.23, only the batch call releases the GIL.
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        template: str | None,
        variables: Mapping[str, Any],
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        own = self._templates.get("default")
        if variables.get("tools") is not None:
            own = self._templates.get("tool_use", own)
        try:
            compiled = own if template is None else self._jinja.from_string(template)
            if compiled:
                return compiled.render({**defaults, **variables, **given})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailed(f"the chat template failed: {error}") from error
        raise TemplateFailed("this model has no chat template; use /v1/completions")


def _load(path: Path) -> Any:
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # from 1.0, only a compiled tokenizer can encode
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
    except Exception as error:  # 0.23 raises nothing narrower
        raise StartupError(f"cannot read {path}: {error}") from error
    return tokenizer


def _template_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str | None]:
    if (path := folder / CHAT_TEMPLATE).is_file():
        return {"default": path.read_text(encoding="utf-8-sig")}
    source = config.get("chat_template")
    if isinstance(source, list):
        return {item.get("name"): item.get("template") for item in source}
    return {"default": source}
