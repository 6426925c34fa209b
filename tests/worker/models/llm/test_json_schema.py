"""Constrained decoding. A model with random weights shows that the constraint alone makes an answer valid."""

import itertools
import json

import pytest
import torch
from jsonschema import validate

from rig.chat import run_out_of_memory, tiny_chat
from rig.units import Work, load, run
from speechfleet.contract.requests import GenerateRequest

CALL = {
    "type": "object",
    "properties": {
        "reason": {"enum": ["billing", "Kündigung", "解約"]},
        "note": {"type": ["string", "null"], "maxLength": 8},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
    },
    "required": ["reason", "note", "items"],
    "$defs": {
        "item": {"type": "object", "properties": {"count": {"type": "integer", "minimum": 0, "maximum": 99}}}
    },
}


def work(schema=CALL, prompt="Why?", **fields):
    return Work(GenerateRequest.parse({"prompt": prompt, "json_schema": schema, **fields}))


def generate(unit, schema=CALL, **fields):
    job = work(schema, **fields)
    result = run(unit, job)[job]
    assert "".join(each.text for each in job.streamed) == result.text
    return result


def codes(result):
    return [each.code for each in result.warnings]


@pytest.fixture(autouse=True)
def _delta_for_each_token(monkeypatch):
    monkeypatch.setattr("speechfleet.worker.models.llm.answer._DELTA_INTERVAL_SECONDS", 0)


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    """It has more logits than tokens, as Qwen does, and samples from its three best tokens."""
    folder = tiny_chat(tmp_path_factory.mktemp("chat"), vocab_size=300)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 3, "eos_token_id": 256}')
    return load(folder, "llm", max_new_tokens=200)


def test_sampled_answers_fit_the_schema_and_invent_no_fields(unit):
    jobs = [work(prompt="Why?" * number, temperature=5) for number in range(1, 13)]
    results = run(unit, *jobs).values()
    for result in results:
        validate(result.data, CALL)
        assert list(result.data) == ["reason", "note", "items"]
        assert json.loads(result.text) == result.data
        assert (result.finish_reason, result.warnings) == ("stop", [])
    assert len({each.text for each in results}) > 6


def test_answers_share_a_batch_with_plain_ones_and_with_one_that_fails(unit):
    def jobs():
        return [work(), work(None, max_new_tokens=9), work({"type": "boolean"})]

    alone = [run(unit, job)[job].text for job in jobs()]
    endless = work({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})
    together = jobs()
    results = run(unit, *together)
    assert [results[job].text for job in together] == alone
    together = jobs()
    results = run(unit, *together, endless)
    assert [results[job].text for job in together] == alone
    assert results[endless].code == "invalid_request"


def test_answer_survives_out_of_memory(unit):
    wanted, calls = generate(unit).data, itertools.count(1)
    with unit.network.model.register_forward_pre_hook(
        lambda *_: run_out_of_memory() if next(calls) == 15 else None
    ):
        result = generate(unit)
    assert (result.data, result.fallback_used) == (wanted, True)


def test_answer_resumes_from_any_token_even_inside_a_character(unit):
    first = work(
        {
            "type": "array",
            "prefixItems": [{"const": "解約"}, {"type": "boolean"}],
            "items": False,
            "minItems": 2,
        }
    )
    whole = run(unit, first)[first]
    for count in range(1, len(first.values)):
        second = Work(first.request, values=first.values[:count])
        before = whole.text[: second.values[-1].streamed]
        assert run(unit, second)[second].data == whole.data
        assert before + "".join(each.text for each in second.streamed) == whole.text


def test_cut_answer_has_no_data_even_if_it_parses(unit):
    result = generate(unit, {"const": 12345}, max_new_tokens=3)
    assert (result.text, result.finish_reason, codes(result)) == ("123", "length", ["text_cut"])
    assert "no data" in result.warnings[0].message
    assert "data" not in result.model_dump()
    assert generate(unit, {"const": 12345}, max_new_tokens=5).data == 12345


def test_tags_and_stop_strings_inside_the_json_stay(unit):
    text = " <think>a</think> <|im_start|>assistant END \ufffd "
    result = generate(unit, {"const": text}, stop="END")
    assert (result.data, codes(result)) == (text, ["option_ignored"])


def test_model_that_loves_whitespace_cannot_loop_on_it(unit):
    bias = torch.zeros(300)
    bias[unit.processor.tokenizer.encode(" \n\t")] = 1000
    loose = CALL | {"x-guidance": {"whitespace_flexible": True}}
    with unit.network.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias):
        validate(generate(unit, loose).data, CALL)


@pytest.mark.parametrize(
    ("schema", "data", "warnings"),
    [
        ({"type": "string"}, "7" * 32, ["unreliable_text"]),
        ({"type": "string", "minLength": 60}, "7" * 60, ["unreliable_text"]),
        ({"const": [7] * 30}, [7] * 30, []),
    ],
)
def test_string_is_closed_when_the_model_loops_in_it(unit, schema, data, warnings):
    bias = torch.zeros(300)
    bias[unit.processor.tokenizer.encode("7")] = 1000
    with unit.network.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias):
        result = generate(unit, schema)
    assert (result.data, codes(result)) == (data, warnings)


def test_prompt_has_the_schema_and_closes_the_reasoning_that_a_template_opens(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}<think>"
    unit = load(tiny_chat(tmp_path, template=template), "llm")
    job = work({"type": "boolean"}, system="Be brief.")
    ((_, piece),) = unit.processor.prepare(job.request, None, ())
    prompt = unit.processor.chat.decode(piece.input.tokens)
    assert prompt.startswith("system:Be brief.")
    assert prompt.endswith('{"type": "boolean"}|user:Why?|<think>\n</think>\n\n')
    assert isinstance(run(unit, job)[job].data, bool)
