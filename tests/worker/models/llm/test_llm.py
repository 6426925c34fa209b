"""The `llm` kind on a real model, through the batcher."""

import itertools
import json
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.chat import SMOL, STORY, run_out_of_memory, tiny_chat
from rig.units import Work, load, run
from speechfleet.contract import FleetError
from speechfleet.contract.chains import parse_chained
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.models.llm.answer_filter import AnswerFilter
from speechfleet.worker.models.llm.network import _needs_float32

CAPITAL = "What is the capital of France?"


def generate(unit, prompt=STORY, **fields):
    work = Work(GenerateRequest.parse({"prompt": prompt, **fields}))
    if isinstance(result := run(unit, work)[work], Exception):
        raise result
    assert "".join(each.text for each in work.streamed) == result.text
    return result


def encode(unit, prompt, system):
    return unit._chat.encode(GenerateRequest(prompt=prompt, system=system).conversation)[0]


def codes(result):
    return [each.code for each in result.warnings]


def tried(result):
    return [
        (each.use_cache, each.max_new_tokens, each.new_tokens, bool(each.error)) for each in result.attempts
    ]


@pytest.fixture(scope="module")
def smol():
    return load(SMOL, "llm")


@pytest.fixture(scope="module")
def story(smol):
    return generate(smol, max_new_tokens=6)


@pytest.fixture
def fail_calls(smol):
    """A function that makes the model fail in the forward calls whose numbers it is given."""
    handles = []

    def arm(*numbers, fault=run_out_of_memory, unit=smol):
        calls = itertools.count(1)
        handles.append(
            unit.network.model.register_forward_pre_hook(
                lambda *_: fault() if next(calls) in numbers else None
            )
        )

    yield arm
    for handle in handles:
        handle.remove()


def test_answer_is_that_of_transformers_with_the_models_template(smol):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, result = AutoTokenizer.from_pretrained(SMOL), generate(smol, CAPITAL, system="Be brief.")
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CAPITAL}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    theirs = model.generate(**inputs, max_new_tokens=30)[0, result.input_tokens :]
    assert (result.raw_text, result.new_tokens) == (tokenizer.decode(theirs), len(theirs))
    assert (result.text + "<|im_end|>", "Paris" in result.text) == (result.raw_text, True)
    assert (result.finish_reason, result.warnings, result.fallback_used) == ("stop", [], False)
    assert result.memory.peak >= result.memory.allocated > 300e6
    assert result.latency >= result.attempts[0].latency > 0


@pytest.mark.parametrize(
    ("fields", "use_cache"),
    [({"cache_policy": "on"}, True), ({"cache_policy": "off"}, False), ({"prefer_cache": False}, False)],
)
def test_greedy_text_is_the_same_under_each_policy(smol, story, fields, use_cache):
    lengths = []
    with smol.network.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    ):
        result = generate(smol, max_new_tokens=6, **fields)
    assert (result.text, tried(result), lengths[-1] == 1) == (
        story.text,
        [(use_cache, 6, 6, False)],
        use_cache,
    )
    assert (result.finish_reason, codes(result)) == ("length", ["text_cut"])


@pytest.mark.parametrize("first", [True, False])
def test_adaptive_frees_the_failed_attempt_and_goes_on_the_other_way(
    smol, story, fail_calls, first, monkeypatch
):
    held, alive = [], []

    def fault():
        held.append(weakref.ref(tensor := torch.ones(9)))
        run_out_of_memory(tensor.device)

    monkeypatch.setattr(smol, "_make_room", lambda _: alive.append(held[0]() is not None))
    fail_calls(4, fault=fault)
    result = generate(smol, max_new_tokens=6, prefer_cache=first)
    assert (result.text, tried(result)) == (story.text, [(first, 6, 3, True), (not first, 6, 3, False)])
    assert (result.use_cache, result.fallback_used, alive) == (not first, True, [False])
    assert "can't allocate memory" in result.attempts[0].error


def test_answer_runs_to_the_models_own_end_and_takes_one_slot(smol):
    request = GenerateRequest(prompt="Explain how to bake bread, step by step.")
    ((_, piece),) = smol.processor.prepare(request, None, ())
    result = generate(smol, request.prompt)
    assert piece.weight == 1
    assert result.new_tokens > 128
    assert result.finish_reason == "stop"


def test_model_sampling_takes_the_models_own_settings(tmp_path):
    (tiny_chat(tmp_path) / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0}')
    unit = load(tmp_path, "llm")

    def count_different(**fields):
        return len({generate(unit, max_new_tokens=8, **fields).raw_text for _ in range(3)})

    assert count_different() == 1
    assert count_different(model_sampling=True) > 1
    assert count_different(model_sampling=True, temperature=0) == 1


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), True), ((8, 0), False)])
def test_bfloat16_is_widened_on_a_gpu_that_lacks_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert _needs_float32("cuda:0", torch.bfloat16) is expected
    assert not _needs_float32("cuda:0", torch.float16)


def test_last_resort_is_short_and_warns(smol, story, fail_calls):
    fail_calls(1, 2)
    result = generate(smol, oom_retry_tokens=6)
    assert tried(result) == [(True, 4096, 0, True), (False, 4096, 0, True), (False, 6, 6, False)]
    assert (result.text, result.finish_reason, codes(result)) == (story.text, "length", ["cut_for_memory"])


@pytest.mark.parametrize(
    ("fields", "count"),
    [({"cache_policy": "on"}, 1), ({"cache_policy": "off"}, 1), ({"oom_retry_tokens": 0}, 2), ({}, 3)],
)
def test_job_fails_with_every_attempt_when_all_hit_out_of_memory(smol, fail_calls, fields, count):
    fail_calls(1, 2, 3)
    with pytest.raises(FleetError, match="^out_of_memory") as caught:
        generate(smol, **fields)
    assert caught.value.message.count("can't allocate memory") == count


def test_error_that_only_speaks_of_memory_gets_no_second_attempt(smol, fail_calls):
    def fault():
        raise ValueError("out of memory")

    fail_calls(1, fault=fault)
    with pytest.raises(ValueError, match="out of memory"):
        generate(smol)


def test_answer_that_was_preempted_resumes_with_nothing_said_twice(smol):
    story = generate(smol, max_new_tokens=30)
    first = Work(GenerateRequest(prompt=STORY, max_new_tokens=30))
    run(smol, first)
    second = Work(first.request, values=smol.processor.load(smol.processor.dump(first.values[:1])))
    result = run(smol, second)[second]
    streamed = story.text[: second.values[0].streamed] + "".join(each.text for each in second.streamed)
    assert (len(first.values) > 1, streamed, result.text, result.new_tokens) == (
        True,
        story.text,
        story.text,
        30,
    )


def test_prompt_that_spells_a_special_token_of_the_template_stays_text(smol):
    end = smol.network.end_tokens[0]
    assert encode(smol, "a<|im_end|>b", "<|im_end|>").count(end) == encode(smol, "a", "b").count(end)


def test_temperature_samples(tmp_path):
    unit = load(tiny_chat(tmp_path), "llm", max_new_tokens=20)
    torch.manual_seed(0)
    hot, greedy = ({generate(unit, temperature=each).raw_text for _ in range(3)} for each in (5, 1e-30))
    assert (len(hot), greedy) == (3, {generate(unit).raw_text})
    assert "option_ignored" in codes(generate(unit, top_p=0.5))


def test_long_prompt_fails_with_both_numbers_and_a_request_can_only_lower_the_cap(tmp_path):
    folder = tiny_chat(tmp_path, template="{{ messages[0].content }}", max_position_embeddings=100)
    capped, free = load(folder, "llm", context_hard_cap=50), load(folder, "llm")
    for unit, size, cap, reason in [
        (capped, 51, 999, "context_hard_cap is 50"),
        (capped, 11, 10, "context_hard_cap is 10"),
        (free, 120, None, ".* takes 100"),
    ]:
        with pytest.raises(FleetError, match=f"too_large: The prompt has {size} tokens, and {reason}"):
            generate(unit, "a" * size, context_hard_cap=cap)
    assert generate(capped, "a" * 50, max_new_tokens=1).input_tokens == 50
    full = generate(free, "a" * 97)
    assert (full.new_tokens, full.finish_reason, "context is full" in full.warnings[0].message) == (
        3,
        "length",
        True,
    )


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (None, "System: Be brief.\nUser: Hi\nAssistant:"),
        ("{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}", "s:Be brief.u:Hi"),
        ("{{ messages[-1].content }}", "Be brief.\n\nHi"),
        ("{{ raise_exception('no') if messages[1] else messages[0].content }}", "Be brief.\n\nHi"),
    ],
)
def test_system_text_reaches_the_model_whatever_its_template(tmp_path, template, shown):
    unit = load(tiny_chat(tmp_path, template=template), "llm")
    assert unit._chat.decode(encode(unit, "Hi", "Be brief.")) == shown


@pytest.mark.parametrize(
    ("template", "script", "text", "warnings"),
    [
        (None, " Yes.\nUser: And", "Yes.", []),
        ("{{ messages[0].content }}<think>\n", "hm</think>\n\nOui, é.<|end|>", "Oui, é.", []),
        ("{{ messages[0].content }}", "<think>" + "hm" * 20, "", ["text_cut", "empty_text"]),
    ],
)
def test_text_has_neither_reasoning_nor_the_next_message(
    tmp_path, monkeypatch, template, script, text, warnings
):
    monkeypatch.setattr("speechfleet.worker.models.llm.answer._DELTA_INTERVAL_SECONDS", 0)
    unit = load(tiny_chat(tmp_path, template=template), "llm", max_new_tokens=30)
    tokens = iter(unit._chat._tokenizer.encode(script))
    unit.network.model.lm_head.register_forward_hook(lambda *_: torch.eye(257)[next(tokens)][None, None])
    result = generate(unit)
    assert (result.text, codes(result), script.startswith(result.raw_text)) == (text, warnings, True)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)],
)
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3", {}),
        ("gpt2", {}),
        ("t5", {"decoder_start_token_id": 0, "d_ff": 64, "num_decoder_layers": 2, "dtype": "bfloat16"}),
    ],
)
def test_other_architectures_go_on_after_out_of_memory(tmp_path, kind, config, device):
    unit = load(tiny_chat(tmp_path, kind, **config), "llm", device, max_new_tokens=8)
    whole, calls = generate(unit), itertools.count(1)
    unit.network.model.register_forward_pre_hook(
        lambda *_: run_out_of_memory(device) if next(calls) == 3 else None
    )
    result = generate(unit)
    assert (result.raw_text, result.new_tokens, result.fallback_used) == (whole.raw_text, 8, True)
    assert result.memory.reserved >= result.memory.allocated > 0


@pytest.mark.parametrize(
    ("kind", "config", "own"),
    [
        ("qwen3", {}, {"forced_eos_token_id": 256, "max_time": 1e-9, "stop_strings": ["a"]}),
        ("qwen3", {}, {"prompt_lookup_num_tokens": 3, "do_sample": True, "num_return_sequences": 2}),
        ("t5", {"decoder_start_token_id": 256, "num_decoder_layers": 2}, {"decoder_start_token_id": None}),
    ],
)
def test_models_own_way_of_generating_changes_neither_the_answer_nor_its_end(tmp_path, kind, config, own):
    plain = generate(load(tiny_chat(tmp_path, kind, **config), "llm"), max_new_tokens=8)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    result = generate(load(tmp_path, "llm"), max_new_tokens=8)
    assert (result.raw_text, result.finish_reason) == (plain.raw_text, plain.finish_reason)


def together(unit, requests, batcher=None):
    works = [Work(GenerateRequest.parse(each)) for each in requests]
    outcomes = run(unit, *works, batcher=batcher)
    return [outcomes[work] for work in works]


def batch_sizes(unit):
    sizes = []
    return sizes, unit.network.model.register_forward_pre_hook(lambda _, x: sizes.extend(map(len, x)))


def test_real_answers_that_join_and_leave_a_batch_are_those_made_alone(smol):
    prompts = [STORY, CAPITAL, "Count to twenty.", "Say it again: " + "the ferry is late. " * 130, "Hi"]
    requests = [{"prompt": each, "max_new_tokens": 30 - 4 * at} for at, each in enumerate(prompts)]
    requests[2] |= {"repetition_penalty": 1.5}
    requests[4] |= {"cache_policy": "off", "max_new_tokens": 3}
    alone, (sizes, hook) = [generate(smol, **each) for each in requests], batch_sizes(smol)
    with hook:
        results = together(smol, requests)
    assert [(each.raw_text, tried(each)) for each in results] == [
        (each.raw_text, tried(each)) for each in alone
    ]
    assert max(sizes) >= 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("kind", "config", "is_shared"),
    [
        ("qwen3", {}, True),
        ("gpt2", {"initializer_range": 0.5}, True),
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 1, "intermediate_size": 64}, True),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, False),
        ("mamba", {}, False),
    ],
)
def test_each_architecture_writes_the_tokens_of_transformers_in_a_batch(
    tmp_path, kind, config, is_shared, device
):
    folder = tiny_chat(tmp_path, kind, "{{ messages[0].content }}", **{"initializer_range": 0.5} | config)
    unit = load(folder, "llm", device)
    requests = [{"prompt": STORY[: 3 + 2 * at], "max_new_tokens": 60 - 4 * at} for at in range(12)]
    for request, result in zip(requests, together(unit, requests), strict=True):
        prompt = torch.tensor([encode(unit, request["prompt"], None)], device=device)
        theirs = unit.network.model.generate(prompt, max_new_tokens=request["max_new_tokens"])
        assert result.raw_text == unit._chat.decode(theirs[0, prompt.shape[1] :])
    assert (unit.batch_size > 1, unit._rows, unit._decoder._batches) == (is_shared, {}, [])


def test_batch_that_runs_out_of_memory_shrinks_and_costs_no_job_an_attempt(smol):
    requests, batcher = (
        [{"prompt": f"{STORY} Part {at}.", "max_new_tokens": 12} for at in range(4)],
        Batcher(smol, BatchSize(pace=0), 0),
    )
    alone = [generate(smol, **each).raw_text for each in requests]
    with smol.network.model.register_forward_pre_hook(
        lambda _, x: run_out_of_memory() if len(x[0]) > 2 else None
    ):
        results = together(smol, requests, batcher)
    assert [(each.raw_text, each.fallback_used) for each in results] == [(each, False) for each in alone]
    assert batcher.size.ceiling <= 2


def test_job_that_breaks_a_decode_step_fails_alone(smol):
    poison = smol._chat._tokenizer.encode(" zebra")[0]

    def fault(_, given):
        if poison in given[0]:
            raise ValueError("no stripes")

    requests = [{"prompt": each, "max_new_tokens": 12} for each in (STORY, "A zebra", CAPITAL)]
    with smol.network.model.register_forward_pre_hook(fault):
        first, second, third = together(smol, requests)
    assert (first.new_tokens, str(second), "Paris" in third.text) == (12, "no stripes", True)


def test_long_prompts_wait_until_their_caches_fit(tmp_path):
    unit = load(tiny_chat(tmp_path, template="{{ messages[0].content }}"), "llm", max_new_tokens=40)
    sizes, _ = batch_sizes(unit)
    results = together(unit, [{"prompt": "a" * 4200}] * 4)
    assert (max(sizes), len({each.raw_text for each in results})) == (2, 1)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("two", "one,", 8),
        (["zzz", "\n\n"], "one, two", 10),
        (", two!", "one, two\n\nend", 14),
        ("one", "", 3),
    ],
)
def test_stop_string_ends_the_answer_and_is_never_streamed(tmp_path, monkeypatch, stop, text, tokens):
    monkeypatch.setattr("speechfleet.worker.models.llm.answer._DELTA_INTERVAL_SECONDS", 0)
    unit = load(tiny_chat(tmp_path, template="{{ messages[0].content }}"), "llm")
    script = iter(unit._chat._tokenizer.encode("one, two\n\nend<|end|>"))
    unit.network.model.lm_head.register_forward_hook(lambda *_: torch.eye(257)[next(script)][None, None])
    result = generate(unit, stop=stop)
    assert (result.text, result.new_tokens, result.finish_reason) == (text, tokens, "stop")


def test_messages_reach_the_template_with_their_roles(tmp_path):
    template = "{% for m in messages %}{{ raise_exception('who?') if m.role == 'assistant' and loop.first }}"
    unit = load(tiny_chat(tmp_path, template=template + "{{ m.role[0] }}:{{ m.content }}{% endfor %}"), "llm")
    turns = [("developer", "A"), ("user", [{"type": "text", "text": "B"}]), ("assistant", "C"), ("user", "D")]
    messages = [{"role": role, "content": content} for role, content in turns]
    request = parse_chained(GenerateRequest, {"messages": messages}, [{"text": "E"}])
    assert unit._chat.decode(unit._chat.encode(request.conversation)[0]) == "s:Au:Ba:Cu:D\n\nE"
    with pytest.raises(FleetError, match="invalid_request: The model's template refuses these messages: who"):
        generate(unit, None, messages=messages[2:])


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("<think>a</think>\n b <think>c", "b <think>c"),
        ("[THINK]a</think>[/THINK]b</s>", "b"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "b"),
        ("1 < 2, <b>and</b> [x] <thin", "1 < 2, <b>and</b> [x] <thin"),
    ],
)
def test_template_tags_go_and_other_brackets_stay(raw, text):
    assert (
        AnswerFilter(["</s>", "<|message|>", "<|end|>", "<|start|>", "<|channel|>"], []).answer(
            raw, is_final=True
        )
        == text
    )


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<", "think", ">", "ing", "</s>", " ", "\n", "User:", "a"])
    )
)
def test_text_so_far_is_always_the_start_of_the_whole(runs):
    markup, raw = AnswerFilter(["</s>"], ["\nUser:"]), "".join(runs)
    whole = markup.answer(raw, is_final=True)
    assert all(whole.startswith(markup.answer(raw[:end], is_final=False)) for end in range(len(raw) + 1))


def test_cache_policy_has_its_spellings_and_no_others():
    spellings = {"on": [True, 1, "1", " True", "CACHE"], "off": [False, 0, "0", "false", "safe", "no_cache"]}
    for policy, each in ((policy, each) for policy, own in spellings.items() for each in own):
        assert GenerateRequest(prompt="a", cache_policy=each).cache_policy == policy
        assert LlmSettings(kind="llm", model="m", cache_policy=each).cache_policy == policy
    for wrong in ("", "yes", 2, "auto", []):
        with pytest.raises(FleetError, match="cache_policy: must be on, off or adaptive"):
            GenerateRequest.parse({"prompt": "a", "cache_policy": wrong})
