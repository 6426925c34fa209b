import json

import jiwer
import numpy as np
import pytest

from rig import media, words
from rig.chat import tiny_chat
from rig.units import load, transcribe
from speechfleet.contract import FleetError


@pytest.fixture(scope="module")
def wav2vec2():
    return load("facebook/wav2vec2-base-960h", "transformers")


def test_another_model_transcribes_with_times(wav2vec2, tmp_path):
    samples = np.concatenate([media.sentence(media.FIRST), media.silence(30), media.sentence(media.SECOND)])
    result = transcribe(wav2vec2, media.save(tmp_path / "a.wav", samples))
    assert jiwer.wer(" ".join(words(media.TEXT)), " ".join(words(result.text))) < 0.1
    second = 30.25 + len(media.sentence(media.FIRST)) / media.RATE
    assert [segment.start for segment in result.segments] == pytest.approx([0.25, second], abs=0.3)
    assert result.model == "facebook/wav2vec2-base-960h"


def test_options_that_the_model_lacks_are_not_dropped_in_silence(wav2vec2, sample):
    assert [warning.code for warning in transcribe(wav2vec2, sample, prompt="Hi").warnings] == [
        "option_ignored"
    ]
    with pytest.raises(FleetError, match="can't translate"):
        transcribe(wav2vec2, sample, translate=True)


def test_ctc_model_whose_tokenizer_gives_no_offsets_has_rough_times(tmp_path, sample):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tiny_chat(tmp_path)
    config = transformers.ParakeetCTCConfig(vocab_size=257, pad_token_id=256, encoder_config=sizes)
    transformers.ParakeetForCTC(config).save_pretrained(tmp_path)
    transformers.ParakeetFeatureExtractor().save_pretrained(tmp_path)
    result = transcribe(load(tmp_path, "transformers"), sample, words=True)
    assert [warning.code for warning in result.warnings] == ["rough_times"]


def test_whisper_unit_names_the_right_kind_for_another_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))
    with pytest.raises(FleetError, match='kind = "transformers"'):
        load(tmp_path)
