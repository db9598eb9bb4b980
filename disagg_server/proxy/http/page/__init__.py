"""The status page: its source files, joined into one response that loads nothing else."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

PAGE_PATH = "/"

# They share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "api", "history", "cluster", "header", "charts", "table", "pools"),
    *("overview", "waterfall", "requests", "prompt", "main"),
)


@cache
def page() -> tuple[bytes, dict[str, str]]:
    """The HTML and its headers. It is the same for every proxy, and holds no data."""
    style = _read("style.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = _read("index.html").replace("<!-- style -->", f"<style>{style}</style>")
    html = html.replace("<!-- script -->", f'<script type="module">{script}</script>')
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",  # the tab's icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so that assigning to innerHTML throws
    )
    return html.encode(), {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
