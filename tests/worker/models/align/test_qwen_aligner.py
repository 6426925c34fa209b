import itertools

import numpy as np
import pytest
import torch
import transformers

from rig import media
from rig.qwen import tiny_qwen
from rig.units import load, run, source, transcribe, work
from speechfleet.contract import FleetError
from speechfleet.contract.requests import AlignRequest
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.samples import level


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("aligner")), tiny_qwen(folder, aligner=True)


def words_of(result):
    return [word for segment in result.segments for word in segment.words]


def test_batched_jobs_get_the_times_of_the_librarys_own_classes(saved, tmp_path):
    folder, model = saved
    processor, samples = transformers.AutoProcessor.from_pretrained(folder), media.speech()
    asked = {
        media.save(tmp_path / "a.wav", samples): media.TEXT,
        media.save(tmp_path / "b.wav", samples[:-4_000]): media.FIRST,
    }
    jobs = [work(path, kind=AlignRequest, text=text) for path, text in asked.items()]
    results = run(load(folder, "ctc"), *jobs)
    for job, (path, text) in zip(jobs, asked.items(), strict=True):
        inputs, split = processor.prepare_forced_aligner_inputs(
            level(np.concatenate(list(Recording(source(path))))), text
        )
        with torch.inference_mode():
            logits = model(**inputs).logits
        (expected,) = processor.decode_forced_alignment(
            logits, inputs["input_ids"], split, model.config.timestamp_token_id
        )
        assert [(each.word, each.start, each.end) for each in words_of(results[job])] == [
            (word, each["start_time"], each["end_time"])
            for word, each in zip(text.split(), expected, strict=True)
        ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_recording_of_several_parts_and_words_of_any_script_are_all_timed(saved, tmp_path, device):
    path = media.save(tmp_path / "a.wav", np.tile(media.speech(), 12))
    result = transcribe(
        load(saved[0], "ctc", device),
        path,
        kind=AlignRequest,
        text="— Well, <timestamp> - 你好。 ok",
        language="zh",
    )
    assert [each.word for each in words_of(result)] == ["—", "Well,", "<timestamp>", "-", "你", "好。", "ok"]
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(words_of(result)))
    assert (result.language, result.duration) == (
        "zh",
        pytest.approx(12 * len(media.speech()) / media.RATE, abs=0.01),
    )


@pytest.mark.parametrize(
    ("seconds", "fields", "code"),
    [
        (301, {}, "too_large"),
        (1, {"text": "a " * 3001}, "too_large"),
        (1, {"language": "pl"}, "unsupported_language"),
    ],
)
def test_what_it_is_not_made_for_is_refused(saved, tmp_path, seconds, fields, code):
    with pytest.raises(FleetError) as caught:
        transcribe(
            load(saved[0], "ctc"),
            media.save(tmp_path / "a.wav", media.hiss(seconds)),
            kind=AlignRequest,
            **{"text": "Hello"} | fields,
        )
    assert caught.value.code == code


def test_recogniser_is_refused_with_the_kind_to_use(tmp_path):
    tiny_qwen(tmp_path)
    with pytest.raises(FleetError, match='kind = "transformers"'):
        load(tmp_path, "ctc")
