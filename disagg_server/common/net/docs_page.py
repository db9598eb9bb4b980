"""`/docs`: Swagger UI, served from an installed package so that it works without the internet."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

SCHEMA_PATH = "/openapi.json"
_PAGE, _SCRIPT, _STYLE = "/docs", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"
DOCS_PATHS = frozenset({SCHEMA_PATH, _PAGE, _SCRIPT, _STYLE})


def docs_routes(title: str) -> list[Route]:
    """The page and its files. The caller serves the schema at `SCHEMA_PATH`."""
    assets = [Route(path, partial(_asset, path.rpartition("/")[2])) for path in (_SCRIPT, _STYLE)]
    return [Route(_PAGE, partial(_page, title)), *assets]


# A worker needs FastAPI only here. These two are not async, so Starlette imports it in a thread.
def _page(title: str, request: Request) -> Response:
    from fastapi.openapi.docs import get_swagger_ui_html

    root = request.scope.get("root_path", "").rstrip("/")
    return get_swagger_ui_html(
        title=title,
        openapi_url=root + SCHEMA_PATH,
        swagger_js_url=root + _SCRIPT,
        swagger_css_url=root + _STYLE,
        swagger_favicon_url="data:,",
    )


def _asset(name: str, request: Request) -> Response:
    return FileResponse(str(files("fastapi_offline") / "static" / name))
