import pytest
import torch

from rig.classifiers import letter_classifier
from rig.units import Work, load, run
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import RedactRequest
from speechfleet.contract.results import Segment, Transcript
from speechfleet.worker.models.pii.transcript_part import TranscriptPart

CALL = [
    "Hello, this is Margaret Thompson, 42 Maple Street, Springfield.",
    "I paid Netflix $15 on Monday, and then flew to Paris.",
    "And what's going on with Wyatt today?",
]
REDACTED = ["Hello, this is [NAME], [ADDRESS].", CALL[1], "And what's going on with [NAME] today?"]


def job(lines, kinds=("all",), values=()):
    segments = [Segment(start=at, end=at + 1, text=line) for at, line in enumerate(lines)]
    part = TranscriptPart(Transcript(text=" ".join(lines), language="en", segments=segments))
    return Work(RedactRequest(redact=list(kinds)), lambda _: part, list(values))


def texts(result):
    return [segment.text for segment in result.segments]


@pytest.mark.slow
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_default_model_redacts_several_jobs_in_a_batch(monkeypatch, has_bfloat16):
    if has_bfloat16 and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("This CPU has no bfloat16.")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    unit = load("openai/privacy-filter", "pii")
    call, short, silent = job(CALL), job(["Thank you for calling."]), job([])
    results = run(unit, call, short, silent)
    assert texts(results[call]) == REDACTED
    assert texts(results[short]) == ["Thank you for calling."]
    assert results[silent].text == ""


def test_any_classifier_reads_all_of_a_text_that_is_longer_than_its_window(tmp_path):
    unit = load(letter_classifier(tmp_path, ["O", "B-LOC", "B-PER"]), "pii")
    lines = [f"we met a{letter}qa in the old town" for letter in "bcdefghijk"]
    whole = job(lines)
    assert texts(run(unit, whole)[whole]) == ["we met [NAME] in the old town"] * 10
    resumed = job(lines, values=unit.processor.load(unit.processor.dump(whole.values[:3])))
    assert texts(run(unit, resumed)[resumed]) == ["we met [NAME] in the old town"] * 10


def test_model_that_lacks_a_kind_fails_the_job_and_gives_no_less(tmp_path):
    unit = load(letter_classifier(tmp_path, ["O", "B-PER"]), "pii")
    names, everything = job(["hi iqbal"], ["name"]), job(["hi iqbal"])
    results = run(unit, names, everything)
    assert results[names].text == "hi [NAME]"
    assert "no label for address" in results[everything].message


def test_unusual_labels_must_be_named_in_the_settings(tmp_path):
    folder = letter_classifier(tmp_path, ["O", "B-WHO"])
    with pytest.raises(FleetError, match="Set the unit's `labels` from o, who"):
        load(folder, "pii")
    with pytest.raises(FleetError, match="no label 'whom'"):
        load(folder, "pii", labels={"WHOM": "name"})
    named = job(["hi iqbal"], ["name"])
    assert run(load(folder, "pii", labels={"WHO": "name"}), named)[named].text == "hi [NAME]"
