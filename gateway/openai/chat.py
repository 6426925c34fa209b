"""The route for chat completions."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse, Response

from speechfleet.client import AsyncJob
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Generation, JobWarning
from speechfleet.gateway.aliases import chat_unit_for
from speechfleet.gateway.bodies import openapi_body, read_json
from speechfleet.gateway.context import fleet_config_of
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.job_fields import draft_job
from speechfleet.gateway.openai.events import EVENT_STREAM, encode_events
from speechfleet.gateway.openai.extensions import steps_and_warnings
from speechfleet.gateway.pending_jobs import PendingJob

router = APIRouter()

#: OpenAI's fields that are refused, since ignoring one would give another kind of answer than the caller expects. Each
#: is listed with the values that leave its feature off, which are accepted.
_UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    """`name` and `strict` are not read, since every answer is held to its schema."""

    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatBody(BaseModel):
    """OpenAI's fields for a chat completion. The other fields of a generation job are accepted too."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    model: str | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    #: The job's own field. As an extra it would be ignored if invalid, and the caller would get plain text.
    json_schema: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@router.post("/v1/chat/completions", openapi_extra=openapi_body(json=ChatBody))
async def complete(request: Request) -> Response:
    """Have a chat model answer a conversation."""
    body = await read_json(request, ChatBody)
    _remove_unsupported(body.model_extra or {})
    fields = body.model_dump(include={"messages", "temperature", "top_p", "stop"})
    fields["unit"] = chat_unit_for(body.model, (await fleet_config_of(request)).units)
    fields["json_schema"] = _json_schema_of(body)
    fields["model_sampling"] = True
    fields["max_new_tokens"] = (
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    )
    draft = draft_job(request, GenerateRequest, fields, body)
    pending = await PendingJob.send(request, draft)
    envelope = {
        "id": f"chatcmpl-{pending.job.id}",
        "created": int(time.time()),
        "model": draft.fields["unit"] or GenerateRequest.default_unit,
    }
    if body.stream:
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _completion_chunks(
            pending.job, envelope, draft.ignored.warnings, include_usage=include_usage
        )
        return await pending.stream(_encode_chunks(chunks), EVENT_STREAM)
    result: Generation = await pending.result()
    message = {"role": "assistant", "content": result.text, "refusal": None}
    completion = {
        **envelope,
        "object": "chat.completion",
        "choices": [_choice(result.finish_reason, message=message)],
        "usage": _usage(result),
        **steps_and_warnings(result, pending.job.id),
    }
    return JSONResponse(completion, headers=pending.headers(result))


def _json_schema_of(body: ChatBody) -> dict[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return body.json_schema
    if body.json_schema is not None:
        raise invalid_request("Give either response_format or json_schema.")
    if wanted.type == "json_object":
        return {"type": "object"}
    named = wanted.json_schema
    if named is None:
        raise invalid_request("response_format: the type json_schema needs a json_schema, with its schema.")
    return {"description": named.description} | named.json_schema if named.description else named.json_schema


def _remove_unsupported(extras: dict[str, Any]) -> None:
    """Remove each unsupported field that is set to a harmless value, such as `n=1`. Any other value is refused."""
    for name in list(extras):
        if name not in _UNSUPPORTED_FIELDS:
            continue
        if extras.pop(name) not in _UNSUPPORTED_FIELDS[name]:
            raise invalid_request(f"{name} is not supported: the answer is one choice of text. Leave it out.")


async def _completion_chunks(
    job: AsyncJob[Generation],
    envelope: dict[str, Any],
    warnings: Sequence[JobWarning],
    *,
    include_usage: bool,
) -> AsyncIterator[dict[str, Any]]:
    envelope = envelope | {"object": "chat.completion.chunk"}
    if include_usage:
        envelope["usage"] = None
    # The first delta must name the role, even if the answer is empty.
    has_sent_role = False
    async for text in job.stream():
        delta = {"content": text} if has_sent_role else {"role": "assistant", "content": text}
        has_sent_role = True
        yield envelope | {"choices": [_choice(None, delta=delta)]}
    result = await job.result()
    delta = {} if has_sent_role else {"role": "assistant", "content": ""}
    last_choice = _choice(result.finish_reason, delta=delta)
    yield envelope | {"choices": [last_choice]} | steps_and_warnings(result, job.id, warnings)
    if include_usage:
        yield envelope | {"choices": [], "usage": _usage(result)}


async def _encode_chunks(chunks: AsyncIterator[dict[str, Any]]) -> AsyncGenerator[bytes, None]:
    async with aclosing(encode_events(chunks)) as events:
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
