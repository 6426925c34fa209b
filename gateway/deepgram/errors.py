"""Errors in Deepgram's formats."""

import uuid
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from speechfleet.contract.errors import FleetError

#: Deepgram's `err_code` for the statuses that its clients tell apart. For any other, it is the status's phrase.
_CODE_BY_STATUS = {
    401: "INVALID_AUTH",
    403: "INSUFFICIENT_PERMISSIONS",
    413: "PAYLOAD_TOO_LARGE",
    429: "TOO_MANY_REQUESTS",
    499: "CLIENT_CLOSED_REQUEST",
    500: "INTERNAL_SERVER_ERROR",
}
#: Proxies refuse a response whose headers are long.
_MAX_HEADER_CHARACTERS = 500


def error_json(error: FleetError, status: int, request_id: str) -> dict[str, Any]:
    """Deepgram has an older and a newer set of fields, and clients read either. `details` is the fleet's own code."""
    category = _CODE_BY_STATUS.get(status) or HTTPStatus(status).phrase
    return {
        "err_code": category,
        "err_msg": error.message,
        "category": category,
        "message": error.message,
        "details": error.code,
        "request_id": request_id,
    }


def error_response(error: FleetError, status: int) -> JSONResponse:
    request_id = str(uuid.uuid4())
    # Many WebSocket libraries show only the headers of a refused handshake.
    reason = error.message.encode("unicode_escape").decode()[:_MAX_HEADER_CHARACTERS].strip()
    headers = {"dg-request-id": request_id, "dg-error": reason}
    return JSONResponse(error_json(error, status, request_id), status, headers)


def error_message(error: FleetError, variant: str | None = None) -> dict[str, Any]:
    """The error as a message of a live stream."""
    return {"type": "Error", "variant": variant or error.code, "description": error.message}
