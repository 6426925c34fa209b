"""The routes that serve the page's static files."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request
from starlette.responses import Response

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; media-src blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}


@router.get("/")
@router.get("/page.js")
@router.get("/page.css")
@router.get("/page/{name}")
async def show_file(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2] or "index.html"
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    # The name is compared with the folder's listing and never joined to a path, so it can't reach another file.
    for file in (files(__package__) / "static").iterdir():
        if media_type and file.name == name:
            return Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
    raise HTTPException(404)
