"""Every error, in the shape of OpenAI's API."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER

from speechfleet.contract.errors import FleetBusy, FleetError
from speechfleet.gateway.access_log import VERSION_HEADER

_STATUSES = {
    400: (
        "invalid_request",
        "bad_audio",
        "unknown_voice",
        "unsupported_language",
        "input_missing",
        "input_audio_buffer_commit_empty",
    ),
    401: ("invalid_api_key",),
    403: ("forbidden",),
    404: ("unknown_unit", "unknown_job", "unknown_worker"),
    408: ("request_timeout",),
    409: ("idempotency_conflict", "cancelled", "wait_timeout"),
    413: ("too_large",),
    429: ("busy", "quota_exceeded"),
    503: ("unreachable", "redis_full", "storage_failed", "out_of_memory"),
}
_STATUS = {code: status for status, codes in _STATUSES.items() for code in codes}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_RETRY_SECONDS = 2
#: OpenAI's client won't wait longer, and would try again at once.
_MAX_RETRY_SECONDS = 60


class Error(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str


class Failure(BaseModel):
    error: Error


def refusal(message: str) -> FleetError:
    return FleetError("invalid_request", message)


def error_body(error: FleetError, status: int | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status or _STATUS.get(error.code, 500), "invalid_request_error")
    return Failure(
        error=Error(message=error.message, type=kind, param=getattr(error, "quota", None), code=error.code)
    ).model_dump()


def error_response(error: FleetError, status: int | None = None) -> JSONResponse:
    status = status or _STATUS.get(error.code, 500)
    # OpenAI's client would send a job again after a 409 or a 500, and the fleet has already tried what may help.
    wait = getattr(error, "retry_after", 0) or _RETRY_SECONDS
    headers = {"Retry-After": str(wait)} if status in (408, 429, 503) else {}
    headers |= {} if headers and wait <= _MAX_RETRY_SECONDS else {"X-Should-Retry": "false"}
    headers |= {"Connection": "close"} if status == 408 else {}
    headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return JSONResponse(error_body(error, status), status, headers)


def close_code(error: FleetError) -> int:
    """For a WebSocket that the error ends."""
    return WS_1013_TRY_AGAIN_LATER if isinstance(error, FleetBusy) else WS_1008_POLICY_VIOLATION


def handle_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> JSONResponse:
        if isinstance(error, FleetError):
            return error_response(error)
        if isinstance(error, RequestValidationError):
            faults = (f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
            return error_response(refusal("; ".join(faults)))
        if isinstance(error, HTTPException):
            response = error_response(refusal(f"{error.detail}."), error.status_code)
            response.headers.update(error.headers or {})
            return response
        if isinstance(error, ClientDisconnect):
            return error_response(FleetError("cancelled", "The caller hung up."), 499)
        response = error_response(FleetError("gateway_failed", "The gateway failed. Its log has the cause."))
        response.headers.update(VERSION_HEADER)  # This answer passes through no middleware.
        return response

    for kind in (FleetError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer)
