"""The route for chat completions."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse, Response

from speechfleet.client import AsyncJob
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Generation, JobWarning, all_warnings
from speechfleet.gateway.aliases import chat_unit_for
from speechfleet.gateway.bodies import described, read_json
from speechfleet.gateway.calls import Call, as_events, config_of, headers_of
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.fields import read_job
from speechfleet.gateway.openai.transcripts import steps_and_warnings

router = APIRouter()

#: To ignore one of these would give another kind of answer than was asked for. Each has the values that ask nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatBody(BaseModel):
    """It also takes the other fields of a generation job."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    model: str | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@router.post("/v1/chat/completions", openapi_extra=described(json=ChatBody))
async def complete(request: Request) -> Response:
    asked = await read_json(request, ChatBody)
    _drop_what_asks_nothing(asked.model_extra or {})
    most = asked.max_tokens if asked.max_completion_tokens is None else asked.max_completion_tokens
    fields = asked.model_dump(include={"messages", "temperature", "top_p", "stop"})
    fields |= {"unit": chat_unit_for(asked.model, (await config_of(request)).units), "max_new_tokens": most}
    job = read_job(request, GenerateRequest, fields, asked)
    call = await Call.send(request, GenerateRequest, job.fields, job.options)
    head = {
        "id": f"chatcmpl-{call.job.id}",
        "created": int(time.time()),
        "model": job.fields["unit"] or GenerateRequest.default_unit,
    }
    if asked.stream:
        has_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        chunks = _chunks(call.job, head, job.ignored.warnings, has_usage=has_usage)
        return await call.stream(_until_done(chunks), "text/event-stream", job.ignored.headers)
    result: Generation = await call.awaiting(call.job.result())
    result.warnings += job.ignored.warnings
    message = {"role": "assistant", "content": result.text, "refusal": None}
    body = {"object": "chat.completion", "choices": [_choice(result.finish_reason, message=message)]}
    return JSONResponse(
        head | body | {"usage": _usage(result)} | steps_and_warnings(result, call.job.id),
        headers=job.ignored.headers | headers_of(call.job.id, all_warnings(result)),
    )


def _drop_what_asks_nothing(extra: dict[str, Any]) -> None:
    for name, value in list(extra.items()):
        if value in _UNSUPPORTED.get(name, ()):
            del extra[name]
        elif name in _UNSUPPORTED:
            raise refusal(f"{name} is not supported: the answer is one choice of plain text. Leave it out.")


async def _chunks(
    job: AsyncJob[Generation], head: dict[str, Any], warnings: Sequence[JobWarning], *, has_usage: bool
) -> AsyncIterator[dict[str, Any]]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if has_usage else {})
    role = {"role": "assistant"}
    async for text in job.stream():
        yield head | {"choices": [_choice(None, delta=role | {"content": text})]}
        role = {}
    result = await job.result()
    last = {"choices": [_choice(result.finish_reason, delta=role and role | {"content": ""})]}
    yield head | last | steps_and_warnings(result, job.id, warnings)
    if has_usage:
        yield head | {"choices": [], "usage": _usage(result)}


async def _until_done(chunks: AsyncIterator[dict[str, Any]]) -> AsyncGenerator[bytes, None]:
    async with aclosing(as_events(chunks)) as events:
        async for event in events:
            yield event
    yield b"data: [DONE]\n\n"


def _choice(finish_reason: str | None, **content: object) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(result: Generation) -> dict[str, int]:
    return {
        "prompt_tokens": result.input_tokens,
        "completion_tokens": result.new_tokens,
        "total_tokens": result.input_tokens + result.new_tokens,
    }
