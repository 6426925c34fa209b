"""Chat completions, with OpenAI's own client and a small real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from rig import until
from rig.chat import SMOL, STORY
from rig.site import Site

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "My name is Ingrid."},
    {"role": "assistant", "content": "Hello, Ingrid."},
    {"role": "user", "content": "What is the capital of France?"},
]
TOOL = {"type": "function", "function": {"name": "weather"}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("chat"), tables=f'[units.llm]\nmodel = "{SMOL}"') as site:
        site.worker()
        site.gateway()
        yield site


class Capital(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture
def completions(site):
    with openai.OpenAI(
        base_url=f"{site.base}/v1", api_key="any", max_retries=0, _strict_response_validation=True
    ) as api:
        yield api.chat.completions


@pytest.fixture
def create(completions):
    return completions.create


def test_plain_and_streamed_answers_are_the_jobs(site, create):
    own = site.fleet.generate(messages=TALK).result(120)
    plain = create(model="gpt-4o-mini", messages=TALK, n=1, tools=[], seed=3)
    assert plain.choices[0].message.content == own.text
    assert plain.choices[0].finish_reason == "stop"
    assert "Paris" in own.text
    assert site.http.get("/v1/models/gpt-4o-mini").json()["kind"] == "llm"
    assert plain.usage.prompt_tokens == own.input_tokens
    assert plain.usage.completion_tokens == own.new_tokens
    assert [each["message"][:18] for each in plain.warnings] == ["seed had no effect"]
    *chunks, last = create(model="llm", messages=TALK, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == own.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.choices == []
    assert last.usage == plain.usage
    assert len({each.id for each in chunks}) == 1


def test_answer_ends_at_its_limit_or_before_a_stop_string(site, create):
    cut = create(model="llm", messages=TALK, max_tokens=2)
    assert cut.choices[0].finish_reason == "length"
    assert cut.usage.completion_tokens == 2
    body = {"messages": TALK, "stop": " Paris", "stream": True}
    *events, done = site.http.post("/v1/chat/completions", json=body).text.split("data: ")[1:]
    choices = [json.loads(each)["choices"][0] for each in events]
    text = "".join(each["delta"].get("content", "") for each in choices)
    assert text == "The capital of France is"
    assert choices[-1]["finish_reason"] == "stop"
    assert done == "[DONE]\n\n"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [TOOL]}, "tools is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "str"}}}},
            "type: str",
        ),
        ({"extra_body": {"json_schema": {"type": "str"}}}, "type: str"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "image_url is not supported"),
        ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "a"}]}, "role tool is not supported"),
        ({"messages": [{"role": "user", "content": " "}]}, "all are empty"),
        ({"max_tokens": 0}, "greater than or equal to 1"),
        ({"model": "tts"}, "tts"),
        ({"messages": [{"role": "user", "content": "a " * 9000}], "stream": True}, "9031 tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(create, fields, named):
    with pytest.raises(openai.APIStatusError, match=named) as caught:
        create(**{"model": "llm", "messages": TALK} | fields)
    assert caught.value.status_code in (400, 413)


def test_answers_are_written_side_by_side_and_one_that_is_dropped_is_cancelled(site, create):
    def ask(number):
        messages = [{"role": "user", "content": f"{STORY} It has {number} decks."}]
        chunks = create(model="llm", messages=messages, max_tokens=16, stream=True)
        return "".join(each.choices[0].delta.content or "" for each in chunks)

    alone, endless = list(map(ask, range(3))), {"repetition_penalty": 0.5, "max_new_tokens": 1500}
    with create(
        model="llm", messages=[{"role": "user", "content": STORY}], stream=True, extra_body=endless
    ) as stream:
        job = site.fleet.job(next(stream).id.removeprefix("chatcmpl-"))
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(ask, range(3))) == alone
        assert job.info().state == "running"
    until(lambda: job.info().state == "cancelled")


def test_messages_and_stop_have_one_name_everywhere(site):
    wanted, fields = "The capital of France is", {"messages": TALK, "stop": [" Paris", "a, b"]}
    Path("talk.json").write_text(json.dumps(TALK))
    command = site.run("generate", "--messages", Path("talk.json").resolve(), "--stop", " Paris")
    Path("rows.jsonl").write_text(json.dumps(fields | {"output": "row"}))
    site.fleet.batch("rows.jsonl", "out")
    form = {name: (None, json.dumps(value)) for name, value in fields.items()} | {"task": (None, "generate")}
    posted = site.fleet.job(site.http.post("/v1/jobs", files=form).json()["id"]).result(60)
    bare = site.producer().send_task("speechfleet.generate", kwargs=fields, queue="unit.llm")
    until(bare.ready)
    texts = [
        command.stdout.strip(),
        Path("out/row.txt").read_text().strip(),
        posted.text,
        bare.result["text"],
    ]
    assert texts == [wanted] * 4


def test_response_format_gives_what_openais_client_parses(completions):
    asked = {"model": "llm", "messages": TALK, "response_format": Capital}
    parsed = completions.parse(**asked).choices[0].message.parsed
    with completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert isinstance(parsed, Capital)
    assert streamed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**asked, max_tokens=3)


def test_json_object_begins_an_object_and_text_stays_text(create):
    def answer(kind):
        completion = create(model="llm", messages=TALK, max_tokens=3, response_format={"type": kind})
        return completion.choices[0].message.content

    assert answer("json_object").startswith("{")
    assert answer("text") == "The capital of"


def test_json_schema_gives_the_same_data_everywhere(site):
    question, schema = TALK[-1]["content"], Capital.model_json_schema()
    fields = {"prompt": question, "json_schema": schema}
    wanted = site.fleet.generate(question, json_schema=Capital).result(60).data
    Capital.model_validate(wanted)
    (site.folder / "schema.json").write_text(json.dumps(schema, indent=2), encoding="utf-16")
    command = site.run("generate", question, "--json-schema", "schema.json")
    Path("rows.jsonl").write_text(json.dumps(fields | {"output": "row"}))
    site.fleet.batch("rows.jsonl", "out", formats=["json"])
    bare = site.producer().send_task("speechfleet.generate", kwargs=fields, queue="unit.llm")
    until(bare.ready)
    assert json.loads(command.stdout) == wanted
    assert json.loads(Path("out/row.json").read_text())["data"] == wanted
    assert bare.result["data"] == wanted


@pytest.mark.parametrize("data", [None, [], {"a": {}}, 2**53 - 1, "né 東京"])
def test_data_of_a_step_arrives_unchanged(site, data):
    step = {"task": "generate", "json_schema": {"const": data}}
    job = site.fleet.generate("Hi", max_new_tokens=2, then=[step])
    assert job.result(60).then[0].data == data
    assert site.http.get(f"/v1/jobs/{job.id}").json()["result"]["then"][0]["data"] == data
    assert "data" not in job.info().result
