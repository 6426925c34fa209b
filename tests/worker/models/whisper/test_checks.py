"""What keeps a wrong transcript from passing as plain success."""

import math
from dataclasses import replace

import pytest

from rig.units import transcribe
from speechfleet.contract import FleetError


@pytest.mark.parametrize(("language", "codes"), [("es", ["wrong_language"]), ("en", [])])
def test_wrong_language_is_warned_of(whisper, sample, language, codes):
    warnings = transcribe(whisper, sample, language=language).warnings
    assert [each.code for each in warnings if each.code == "wrong_language"] == codes


def test_nan_fails_the_job(whisper, sample, monkeypatch):
    generate = whisper.engine.generate

    def overflow(*args):
        return [replace(each, tokens=[], mean_log_probability=math.nan) for each in generate(*args)]

    monkeypatch.setattr(whisper.engine, "generate", overflow)
    with pytest.raises(FleetError, match="unit_failed: The model gave NaN"):
        transcribe(whisper, sample)
