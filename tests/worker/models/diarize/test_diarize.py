import base64
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from rig import ROOT, media, talk
from rig.units import decode, load, prepare, transcribe, work
from speechfleet.contract import FleetError
from speechfleet.contract.requests import DiarizeRequest
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.clustering import assign, centroid, find_speakers
from speechfleet.worker.models.diarize.phrases import SpeakerPhrase
from speechfleet.worker.models.diarize.torch_models import TorchSegmentation
from speechfleet.worker.models.runtime.hub import onnx_file


@pytest.fixture(scope="module")
def unit():
    return load(None, "diarize")


@pytest.fixture(scope="module")
def diarize(unit):
    return lambda path, **fields: transcribe(unit, path, kind=DiarizeRequest, **fields)


def enrolled(name, samples, folder):
    path = media.save(folder / f"{name}.wav", samples)
    return Speaker(name, 1, path)


def test_labels_hold_across_parts(diarize, tmp_path):
    truth = talk.dialogue(tmp_path / "a.wav", times=4, gap=5)
    result = diarize(tmp_path / "a.wav")
    assert [each.speaker for each in result.turns] == ["SPEAKER_00", "SPEAKER_01"] * 8
    assert [(each.start, each.end) for each in result.turns] == [
        pytest.approx(each[:2], abs=0.5) for each in truth
    ]
    assert result.duration == pytest.approx(truth[-1][1] + 5, abs=0.01)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 2),
        ({"num_speakers": 1}, 1),
        ({"num_speakers": 3}, 3),
        ({"max_speakers": 1}, 1),
        ({"min_speakers": 3}, 3),
    ],
)
def test_number_of_speakers_is_found_or_obeyed(diarize, tmp_path, fields, count):
    talk.dialogue(tmp_path / "a.wav")
    assert len({each.speaker for each in diarize(tmp_path / "a.wav", **fields).turns}) == count


def test_count_is_not_reached_by_splitting_a_speaker(diarize, tmp_path):
    truth = talk.dialogue(tmp_path / "a.wav", times=3)
    turns = diarize(tmp_path / "a.wav", num_speakers=4).turns
    seconds = Counter()
    for turn in turns:
        seconds[turn.speaker] += turn.end - turn.start
    assert sum(each for _, each in seconds.most_common(2)) > 0.8 * sum(end - start for start, end, _ in truth)


def test_one_speaker_no_speaker_and_too_little_speech(diarize, sample, tmp_path):
    assert {each.speaker for each in diarize(sample).turns} == {"SPEAKER_00"}
    for samples in (media.silence(12), media.hiss(3), media.silence(0.001)):
        assert diarize(media.save(tmp_path / "a.wav", samples)).turns == []
    result = diarize(media.save(tmp_path / "a.wav", media.speech()[:16_000]), num_speakers=5)
    assert (len(result.turns), [each.code for each in result.warnings]) == (1, ["too_few_speakers"])


@pytest.mark.parametrize(
    "fields",
    [{"num_speakers": 0}, {"min_speakers": 3, "max_speakers": 2}, {"num_speakers": 2, "min_speakers": 3}],
)
def test_impossible_counts_are_refused(fields):
    with pytest.raises(FleetError, match="invalid_request"):
        DiarizeRequest.parse({"audio": "a", **fields})


@pytest.mark.parametrize("count", [2, 4, 6])
def test_real_speakers_are_counted_and_the_enrolled_named(diarize, speech, tmp_path, count):
    truth = talk.conversation_of_clips(tmp_path / "a.wav", speech, count, seed=count)
    stranger = truth[0][2]
    voices = [enrolled(who, own[0], tmp_path) for who, own in talk.clips(speech).items() if who != stranger]
    turns = diarize(tmp_path / "a.wav", voices=voices).turns
    assert len({each.speaker for each in turns}) == count
    assert talk.labels(truth, turns) == ["SPEAKER_00" if who == stranger else who for *_, who in truth]


def test_embedding_may_be_a_folder_with_a_graph_over_filterbanks(tmp_path):
    """The stand-in graph's embedding is how much each band varies over time."""
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph([helper.make_node("ReduceL2", ["x"], ["y"], axes=[1], keepdims=0)], "g", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "own.onnx")
    truth = talk.dialogue(tmp_path / "a.wav")
    unit = load(None, "diarize", embedding=str(tmp_path))
    turns = transcribe(unit, tmp_path / "a.wav", kind=DiarizeRequest, num_speakers=2).turns
    assert talk.labels(truth, turns) == ["SPEAKER_00", "SPEAKER_01"] * 2
    with pytest.raises(FleetError, match="has no .onnx file"):
        load(None, "diarize", segmentation=str(ROOT / "docs"))


def test_ten_hours_are_clustered_in_bounded_memory_and_a_rare_speaker_is_kept():
    """A similarity matrix over all the phrases of ten hours would take 200 MB."""
    dice = np.random.default_rng(0)
    voices, truth = np.eye(64)[:6], dice.integers(0, 5, 7200)
    truth[5000:5020] = 5

    def phrase(at, who):
        vector = voices[who] + dice.normal(0, 0.05, 64)
        return SpeakerPhrase(
            0, [(5 * at, 5 * at + 4)], 4, base64.b64encode(vector.astype("<f2").tobytes()).decode()
        )

    windows = [[phrase(at, who)] for at, who in enumerate(truth)]
    tracemalloc.start()
    speakers = find_speakers(windows, 0.7, 1, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 2**20
    assert (
        len(speakers)
        == len({(who, *assign(window, speakers)) for who, window in zip(truth, windows, strict=True)})
        == 6
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_torch_runs_both_models_in_batches_as_onnx_runtime_runs_each_window(unit, device):
    exact, batched = unit, load(None, "diarize", device, engine="torch")
    arrays = [media.speech(), media.sentence(media.SECOND)[:9_000], media.speech()[::-1] + media.hiss(1)[0]]
    clips = Clips.whole([each[:160_000] for each in arrays], device)
    batched._segmenter._on_torch.pads = True
    assert isinstance(batched._segmenter._on_torch, TorchSegmentation)
    for ours, theirs in zip(batched._segmenter.scores(clips), exact._segmenter.scores(clips), strict=True):
        assert np.abs(np.exp(ours) - np.exp(theirs)).mean() < (1e-4 if device == "cpu" else 3e-3)
    assert np.abs(np.subtract(batched._embed(clips), exact._embed(clips))).max() < (
        1e-3 if device == "cpu" else 1e-2
    )


def test_overlapping_windows_go_to_the_model_as_one_copy_of_their_audio(unit, tmp_path):
    talk.dialogue(tmp_path / "a.wav", times=2)
    job = work(tmp_path / "a.wav", kind=DiarizeRequest)
    items = prepare(unit, job)
    (piece,) = (piece for _, piece in items if piece)
    assert piece.weight == len(items) > 4
    assert np.array_equal(piece.input.samples, job.part.decoded.samples)


def test_window_gets_the_same_phrases_beside_other_jobs_and_after_a_resume(unit, sample, tmp_path):
    talk.dialogue(tmp_path / "a.wav")
    alone, resumed = (work(tmp_path / "a.wav", kind=DiarizeRequest) for _ in range(2))
    decode(unit, [alone])
    resumed.values = unit.processor.load(unit.processor.dump(alone.values[:1]))
    decode(unit, [work(sample, kind=DiarizeRequest), resumed])
    for ours, theirs in zip(resumed.values, alone.values, strict=True):
        assert [each.spans for each in ours.phrases] == [each.spans for each in theirs.phrases] != []
        assert centroid(ours.phrases) == pytest.approx(centroid(theirs.phrases), abs=1e-3)


def test_saved_window_has_the_stored_formats_fields_and_no_others(unit):
    phrase = {"talker": 1, "spans": [[0.5, 2.0]], "alone": 1.5, "packed": "ADwAQA=="}
    saved = [{"start": 0.0, "end": 9.984, "phrases": [phrase], "warnings": [], "channel": None}]
    (window,) = unit.processor.load(saved)
    assert window.phrases[0].embedding.tolist() == [1, 2]
    assert unit.processor.dump([window]) == saved


def test_torch_engine_finds_the_same_turns(diarize, tmp_path):
    talk.dialogue(tmp_path / "a.wav")
    ours = transcribe(load(None, "diarize", engine="torch"), tmp_path / "a.wav", kind=DiarizeRequest)
    assert ours.turns == diarize(tmp_path / "a.wav").turns != []


def test_segmentation_graph_of_another_shape_stays_on_onnx_runtime(tmp_path, caplog, sample):
    model = onnx.load(onnx_file("onnx-community/pyannote-segmentation-3.0", lambda *_: None))
    last = model.graph.node[-1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(7, np.float32), "more"))
    model.graph.node.append(helper.make_node("Add", ["before", "more"], last.output))
    last.output[0] = "before"
    onnx.save(model, tmp_path / "model.onnx")
    unit = load(None, "diarize", engine="torch", segmentation=str(tmp_path))
    assert {each.speaker for each in transcribe(unit, sample, kind=DiarizeRequest).turns} == {"SPEAKER_00"}
    assert "runs on ONNX Runtime" in caplog.text
