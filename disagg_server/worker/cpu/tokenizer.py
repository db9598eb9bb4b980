"""A checkpoint's tokenizer and chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg_server.core.errors import StartupError
from disagg_server.worker.cpu.config import read_json
from disagg_server.worker.engine import RequestError


class HubTokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = _load(folder / "tokenizer.json")
        path = folder / "tokenizer_config.json"
        config = read_json(path, dict[str, Any]) if path.is_file() else {}
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._jinja = _environment()
        try:
            source = _template_source(folder, config)
            self._template = self._jinja.from_string(source) if source else None
        except (OSError, ValueError, TemplateError) as error:
            raise StartupError(f"cannot use the chat template in {folder}: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # In 0.23 only the batch call lets go of the GIL.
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
        try:
            compiled = self._template if template is None else self._jinja.from_string(template)
            if compiled:
                return compiled.render({**defaults, **variables, **given})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}", param="messages") from error
        raise RequestError("this model has no chat template; use /v1/completions")


def _load(path: Path) -> Any:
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


def _template_source(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    source: str | list[dict[str, str]] | None = config.get("chat_template")
    if isinstance(source, list):
        return {item.get("name"): item.get("template") for item in source}.get("default")
    return source


def _environment() -> ImmutableSandboxedEnvironment:
    """The dialect of Jinja that Hub templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
