"""Turning errors into HTTP responses and WebSocket close codes. The format is OpenAI's, unless a path has its own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER
from starlette.types import Scope
from starlette.websockets import WebSocket, WebSocketDisconnect

from speechfleet.contract.errors import FleetBusy, FleetError, JobFailed
from speechfleet.gateway.access_log import VERSION_HEADER

#: The HTTP status of each error code. A code that isn't listed gets 500.
_STATUS_BY_CODE = {
    "invalid_request": 400,
    "bad_audio": 400,
    "unknown_voice": 400,
    "unsupported_language": 400,
    "input_missing": 400,
    "input_audio_buffer_commit_empty": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "unknown_unit": 404,
    "unknown_job": 404,
    "unknown_worker": 404,
    "request_timeout": 408,
    "idempotency_conflict": 409,
    "cancelled": 409,
    "wait_timeout": 409,
    "too_large": 413,
    "busy": 429,
    "quota_exceeded": 429,
    "unreachable": 503,
    "redis_full": 503,
    "storage_failed": 503,
    "out_of_memory": 503,
}
_OPENAI_TYPE_BY_STATUS = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_RETRYABLE_STATUSES = (408, 429, 503)
_DEFAULT_RETRY_AFTER_SECONDS = 2
#: OpenAI's client ignores a Retry-After above this and retries almost at once, so it is told not to retry instead.
_MAX_RETRY_AFTER_SECONDS = 60

#: Makes another protocol's response from an error and its HTTP status.
ErrorFormat = Callable[[FleetError, int], JSONResponse]


class Error(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str


class Failure(BaseModel):
    error: Error


def invalid_request(message: str) -> FleetError:
    return FleetError("invalid_request", message)


def idle_error(seconds: float) -> FleetError:
    return FleetError("request_timeout", f"The session sent nothing for {seconds:g} s, and is closed.")


def status_of(error: FleetError) -> int:
    return _STATUS_BY_CODE.get(error.code, 500)


def error_body(error: FleetError, status: int | None = None) -> dict[str, Any]:
    status = status or status_of(error)
    details = Error(
        message=error.message,
        type=_OPENAI_TYPE_BY_STATUS.get(status, "invalid_request_error"),
        param=getattr(error, "quota", None),
        code=error.code,
    )
    return Failure(error=details).model_dump()


def error_response(error: FleetError, status: int | None = None, scope: Scope | None = None) -> JSONResponse:
    """With a request's `scope`, the response has the format of that request's path."""
    status = status or status_of(error)
    own_format: ErrorFormat | None = scope["app"].state.error_formats.get(scope["path"]) if scope else None
    response = (own_format or _openai_response)(error, status)
    response.headers.update(_error_headers(error, status))
    return response


def _error_headers(error: FleetError, status: int) -> dict[str, str]:
    retry_after = getattr(error, "retry_after", 0) or _DEFAULT_RETRY_AFTER_SECONDS
    headers = {}
    if status in _RETRYABLE_STATUSES:
        headers["Retry-After"] = str(retry_after)
    if status not in _RETRYABLE_STATUSES or retry_after > _MAX_RETRY_AFTER_SECONDS:
        # Without this header, OpenAI's client would resend the job after a 409 or a 500, though the fleet has already
        # retried it.
        headers["X-Should-Retry"] = "false"
    if status == 408:
        headers["Connection"] = "close"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers


def _openai_response(error: FleetError, status: int) -> JSONResponse:
    body = error_body(error, status)
    if isinstance(error, JobFailed) and error.result:
        # A speech result's `audio` is a storage URL, which callers must not see.
        body["result"] = error.result.model_dump(
            mode="json", exclude={"audio": True, "then": {"__all__": {"audio"}}}
        )
    return JSONResponse(body, status)


@asynccontextmanager
async def closing_on_error(
    socket: WebSocket, send_error: Callable[[FleetError], Awaitable[None]]
) -> AsyncIterator[None]:
    """Wrap a WebSocket route. A `FleetError` goes out in the protocol's own format, and then closes the socket."""
    with suppress(WebSocketDisconnect):
        try:
            yield
        except FleetError as error:
            await send_error(error)
            code = WS_1013_TRY_AGAIN_LATER if isinstance(error, FleetBusy) else WS_1008_POLICY_VIOLATION
            await socket.close(code)


def add_error_handlers(app: FastAPI, formats_by_path: Mapping[str, ErrorFormat]) -> None:
    app.state.error_formats = formats_by_path
    for error_class in (FleetError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _handle_error)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    respond = partial(error_response, scope=request.scope)
    if isinstance(error, FleetError):
        return respond(error)
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return respond(invalid_request("; ".join(faults)))
    if isinstance(error, HTTPException):
        response = respond(invalid_request(f"{error.detail}."), error.status_code)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        return respond(FleetError("cancelled", "The caller disconnected."), 499)
    response = respond(FleetError("gateway_failed", "The gateway failed. Its log has the cause."))
    # Starlette answers an unhandled exception outside the middleware that adds the version header, so it is added here.
    response.headers.update(VERSION_HEADER)
    return response
