"""What CTranslate2's converter takes on trust from a model's generation_config.json."""

import json

import numpy as np
import pytest

from rig.units import tiny_whisper
from speechfleet.worker.units.whisper.checkpoint import Checkpoint
from speechfleet.worker.units.whisper.ct2_engine import Ct2Engine
from speechfleet.worker.units.whisper.features import LogMel
from speechfleet.worker.units.whisper.vocabulary import Vocabulary


def test_model_that_lists_no_languages_and_heads_that_it_has_lost_finds_languages_and_times(tmp_path):
    tiny_whisper(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": [[7, 0], [19, 11]]}))
    vocabulary = Vocabulary(checkpoint := Checkpoint(tmp_path))
    engine = Ct2Engine(checkpoint, vocabulary, tmp_path / "cache", 1, "cpu")
    spectrogram = LogMel(80)(np.float32(np.random.default_rng(0).normal(0, 0.1, 16_000)))
    (window,), heard = engine.encode([spectrogram], short=True), spectrogram.heard
    (chances,) = engine.languages(window, [range(heard)], heard)
    assert sum(chances.values()) == pytest.approx(1, abs=1e-3)
    places, _ = engine.align(window, vocabulary.prompt([], "en", translate=False), [5, 6, 7], heard)
    assert (len(places), places[-1] > 0, places.tolist()) == (4, True, sorted(places))
