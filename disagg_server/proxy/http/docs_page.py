"""`/docs`: Swagger UI, served from an installed package so that it works without the internet."""

from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

_PAGE, _SCRIPT, _STYLE = "/docs", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"
DOCS_PATHS = frozenset({_PAGE, _SCRIPT, _STYLE})


def add_docs_page(api: FastAPI) -> None:
    async def page(request: Request) -> Response:
        root = request.scope.get("root_path", "").rstrip("/")
        return get_swagger_ui_html(
            title=api.title,
            openapi_url=f"{root}{api.openapi_url}",
            swagger_js_url=root + _SCRIPT,
            swagger_css_url=root + _STYLE,
            swagger_favicon_url="data:,",
        )

    api.add_route(_PAGE, page, include_in_schema=False)
    for path in (_SCRIPT, _STYLE):
        api.add_route(path, partial(_asset, path.rpartition("/")[2]), include_in_schema=False)


async def _asset(name: str, request: Request) -> Response:
    return FileResponse(str(files("fastapi_offline") / "static" / name))
