"""Whisper's torch engine: against transformers and the other engines, and in the form that a GPU needs."""

import jiwer
import numpy as np
import pytest
import torch
import transformers

from rig import media, words
from rig.graphs import FakeRecorder, addresses, fake_graphs
from rig.units import load, references, tiny_whisper, transcribe
from speechfleet.worker.models.runtime import attention
from speechfleet.worker.models.runtime.hub import model_folder
from speechfleet.worker.models.runtime.torch_layers import attend, noise_like
from speechfleet.worker.models.whisper import torch_engine, torch_search
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.search import Search
from speechfleet.worker.models.whisper.torch_rows import DecoderRows
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.residency import CudaProbe

REAL = "openai/whisper-base"


@pytest.fixture(scope="module")
def real():
    return load(REAL, engine="torch")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny_whisper(folder := tmp_path_factory.mktemp("tiny"))
    return folder


def opened(folder, device="cpu"):
    vocabulary = Vocabulary(checkpoint := Checkpoint(folder))
    return torch_engine.TorchEngine(checkpoint, vocabulary, 2, device), vocabulary


def spoken_windows():
    first, second = media.sentence(media.FIRST), media.sentence(media.SECOND)
    return [media.speech(), second, first[:20_000], np.concatenate([second, media.silence(6), first]), first]


def decode(engine, vocabulary, windows, contexts, *, short=True, temperature=0):
    prompts = [vocabulary.prompt(vocabulary.encode(each), "en", translate=False) for each in contexts]
    return engine.generate(engine.encode(windows, short=short), prompts, temperature)


def test_greedy_tokens_are_those_of_transformers(real):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(REAL)
    extractor, vocabulary = transformers.AutoFeatureExtractor.from_pretrained(REAL), real.processor.vocabulary
    windows, contexts = spoken_windows()[:4], ["", " Anna, Zyntriq.", "", " Good morning to you all."]
    for window, context, found in zip(
        windows, contexts, decode(real.engine, vocabulary, windows, contexts, short=False), strict=True
    ):
        prompt = vocabulary.prompt(vocabulary.encode(context), "en", translate=False)
        made = model.generate(
            extractor(window, sampling_rate=16_000, return_tensors="pt").input_features,
            **{"prompt_ids": torch.tensor(prompt[:-3])} if context else {},
            language="en",
            task="transcribe",
            return_timestamps=True,
            force_unique_generate_call=True,
        )
        assert [*prompt, *found.tokens, vocabulary.end] == made[0].tolist()


def test_waiting_windows_take_finished_rows_of_replayed_graphs_and_read_as_they_do_alone(monkeypatch):
    folder = model_folder("openai/whisper-tiny", None, lambda *_: None)
    windows, contexts = spoken_windows(), ["", " Anna, Zyntriq.", "", " Hello." * 70, ""]
    plain, vocabulary = opened(folder)
    alone = [
        decode(plain, vocabulary, [window], [context])[0]
        for window, context in zip(windows, contexts, strict=True)
    ]
    recorder = fake_graphs(monkeypatch)
    monkeypatch.setattr(torch_engine, "_HOST_ROWS", 3)
    engine, _ = opened(folder)
    engine.search._steps_per_check, before = torch_search._STEPS_PER_CHECK, addresses(engine.rows)
    together = decode(engine, vocabulary, windows, contexts)
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    for name in ("mean_log_probability", "no_speech_probability"):
        assert [getattr(each, name) for each in together] == pytest.approx(
            [getattr(each, name) for each in alone], abs=1e-3
        )
    assert (engine.search.graphs.is_on, addresses(engine.rows)) == (True, before)
    assert {rows for rows, *_ in recorder.recorded} == {2, 3}


def test_decode_step_runs_on_the_meta_device(tiny):
    """Meta tensors have no values, so anything that a CUDA graph forbids (a sync, a data-dependent shape) raises."""
    engine, _ = opened(tiny, "meta")
    before = dict(vars(engine.rows))
    with torch.inference_mode():
        engine.rows.decode_step(2, 592, 128)
    assert [name for name, each in vars(engine.rows).items() if each is not before[name]] == []


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_timestamp_rules_choose_what_the_host_search_chooses(tiny, monkeypatch, temperature):
    engine, vocabulary = opened(tiny)
    windows, stamps = [media.hiss(1)], 0
    for seed in range(6):
        random, given = np.random.default_rng(seed), []

        def logits(*_, random=random, given=given):
            row = random.normal(0, 2, vocabulary.size).astype(np.float32)
            # The likeliest timestamps lie around a point that moves forward, so some of them are in the past.
            row[vocabulary.first_timestamp :] += (
                random.uniform(-3, 8) - abs(np.arange(1501) - 60 - 3 * len(given)) / 4
            )
            row[vocabulary.end] += len(given) / 8
            given.append(row)
            return torch.tensor(row)[None]

        monkeypatch.setattr(DecoderRows, "_logits", logits)
        prompt = [vocabulary.start]
        (found,) = engine.generate(engine.encode(windows, short=True), [prompt], temperature)
        search = Search(vocabulary, temperature, 0)
        for row in given:
            row[vocabulary.suppressed] = -np.inf
            search.advance(row)
        assert (found.tokens, found.finished) == (search.tokens, search.hypothesis().finished)
        assert found.mean_log_probability == pytest.approx(search.hypothesis().mean_log_probability, abs=1e-3)
        stamps += sum(token >= vocabulary.first_timestamp for token in found.tokens)
    assert stamps > 30


def test_half_precision_gives_the_same_words(monkeypatch, tmp_path):
    monkeypatch.setattr(torch_engine, "capability", lambda _: 9)
    unit = load("openai/whisper-tiny", engine="torch")
    result = transcribe(
        unit, media.save(tmp_path / "a.wav", media.sentence(media.SECOND)), words=True, prompt="Hi."
    )
    assert (unit.engine.precision, result.language, words(result.text)) == (
        torch.float16,
        "en",
        words(media.SECOND),
    )
    assert result.segments[0].words[0].start == pytest.approx(0.25, abs=0.15)


def test_other_ways_to_attend_give_the_same_tokens_in_half_precision_and_in_graphs(monkeypatch):
    folder = model_folder("openai/whisper-tiny", None, lambda *_: None)
    windows, contexts = spoken_windows()[1::3], ["", " Anna, Zyntriq."]
    expected = decode(*opened(folder), windows, contexts)
    monkeypatch.setattr(torch_engine, "capability", lambda _: 9)
    monkeypatch.setattr(torch_engine, "_TRIAL_ROWS", 1)
    monkeypatch.setattr(attention, "_MAX_TIME_FRACTION", 1000)
    engine, vocabulary = opened(folder)
    with torch.inference_mode():
        engine._choose_attention()
    assert engine.rows.attend_in_step is attention.attend_by_products
    assert engine._network.attend_with_bias is attention.attend_with_folded_bias
    engine.search.graphs._recorder = FakeRecorder()
    assert [each.tokens for each in decode(engine, vocabulary, windows, contexts)] == [
        each.tokens for each in expected
    ]
    assert engine.search.graphs.is_on


def test_way_to_attend_that_is_wrong_or_broken_is_not_taken():
    def wrong(queries, stacked, bias):
        return queries

    def broken(*_):
        raise RuntimeError("no kernel")

    noise = noise_like(torch.empty(3, 2, 2, 16, 8))
    assert {attention.faster_attention(each, noise[0], noise[1:]) for each in (wrong, broken)} == {attend}


def test_window_that_overflows_spoils_no_later_one(tiny):
    engine, vocabulary = opened(tiny)
    (expected,) = decode(engine, vocabulary, [media.hiss(1)], [""])
    (bad,) = decode(engine, vocabulary, [media.hiss(9) * np.nan], [" w1" * 50])
    assert (bad.finished, decode(engine, vocabulary, [media.hiss(1)], [""])) == (False, [expected])


def test_words_and_language_are_those_of_the_onnx_engine(real, whisper, sample):
    ours, theirs = (transcribe(unit, sample, words=True, prompt="A walk.") for unit in (real, whisper))
    assert (ours.language, words(ours.text)) == ("en", words(media.TEXT))
    times = [
        [(word.start, word.end) for each in result.segments for word in each.words]
        for result in (ours, theirs)
    ]
    assert np.abs(np.subtract(*times)).mean() < 0.02


@pytest.mark.slow
def test_word_errors_are_within_half_a_point_of_the_onnx_engine(real, whisper, speech):
    rows = [
        (speech / name / row["file"], row["text"]) for name in ("clips",) for row in references(speech / name)
    ]
    said = [" ".join(words(text)) for _, text in rows]
    ours, theirs = (
        100
        * jiwer.wer(said, [" ".join(words(transcribe(unit, path, language="en").text)) for path, _ in rows])
        for unit in (real, whisper)
    )
    assert ours < theirs + 0.5


@pytest.mark.cuda
def test_gpu_replays_graphs_in_half_precision_and_eviction_frees_them(tmp_path):
    tiny_whisper(tmp_path, forced_tokens=40)
    windows = [media.hiss(1 + number % 25) for number in range(80)]
    contexts = [" w1" * (number % 3 * 30) for number in range(80)]
    expected = decode(*opened(tmp_path), windows, contexts)
    held = []
    for _ in range(3):
        engine, vocabulary = opened(tmp_path, "cuda:0")
        found = decode(engine, vocabulary, windows, contexts)
        assert [each.tokens for each in found[::3]] == [each.tokens for each in expected[::3]]
        assert (engine.search.graphs.is_on, engine.precision) == (True, torch.float16)
        del engine
        CudaProbe(0).release()
        held.append(torch.cuda.memory_reserved())
    assert held[2] - held[0] < 8 * 2**20
