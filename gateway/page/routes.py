"""The routes for the page's own files."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request
from starlette.responses import Response

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_POLICY = "default-src 'self'; img-src data:; media-src blob:; "
_POLICY += "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


@router.get("/")
@router.get("/page.js")
@router.get("/page.css")
@router.get("/page/{name}")
async def show_file(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2] or "index.html"
    for file in (files(__package__) / "static").iterdir():
        if file.name == name and (kind := _TYPES.get(name.rpartition(".")[2])):
            return Response(file.read_bytes(), headers={"Content-Security-Policy": _POLICY}, media_type=kind)
    raise HTTPException(404)
