"""Telling a chat with media from one that only speaks of it."""

import json

import pytest
from msgspec import Raw

from disagg_server.common.core.request import has_media

PARTS = [f"{kind}_{form}" for kind in ("image", "video", "audio") for form in ("url", "embeds")]


def messages(content):
    return Raw(json.dumps([{"role": "user", "content": content}]).encode())


@pytest.mark.parametrize("name", [*PARTS, "input_audio"])
def test_only_a_part_is_media(name):
    assert has_media(messages([{"type": name, name: {}}]))
    assert not has_media(messages(f'Send "{name}", not {name}'))
    assert not has_media(messages([{"type": "text", f"my_{name}": ""}]))
