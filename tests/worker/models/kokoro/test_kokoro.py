"""The `kokoro` kind with its real weights, in this process."""

import json
import statistics
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import pytest
import torch

from rig import media, words
from rig.kokoro import MODEL, kokoro_voices
from rig.units import load, prepare, speak, speech_work, text_part, transcribe
from speechfleet.contract import FleetError
from speechfleet.contract.kinds import KOKORO_VOICES, read_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.models.kokoro import phonemes
from speechfleet.worker.models.kokoro.files import read_styles
from speechfleet.worker.models.kokoro.network import Prompt
from speechfleet.worker.models.runtime.hub import model_file

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]
LINES = ["Nobody on deck spoke.", "Would the weather hold?", "The ferry left a little after dawn."]


def open_unit(device="cpu", **settings):
    return load(MODEL, "kokoro", device, voices_dir=str(kokoro_voices()), **settings)


@pytest.fixture(scope="module")
def kokoro():
    return open_unit(pronunciations={"Zyntriq": "window"})


def inputs(text):
    vocabulary = json.loads(model_file(MODEL, "tokenizer.json", None, lambda *_: None).read_bytes())["model"][
        "vocab"
    ]
    tokens = [vocabulary[each] for each in phonemes.from_text("en-us", text)]
    return tokens, read_styles(kokoro_voices() / "af_heart.bin")[len(tokens) - 1]


def difference(one, other):
    """Compare two clips by their spectrograms at equal loudness, since the phases follow the excitation's noise."""
    first, second = (
        torch.stft(
            torch.tensor(each / each.std()), 1024, window=torch.hann_window(1024), return_complex=True
        ).abs()
        for each in (one, other)
    )
    return float((first - second).norm() / second.norm())


def test_network_makes_the_audio_of_the_makers_graph(kokoro):
    tokens, style = inputs(LINES[0])
    session = onnxruntime.InferenceSession(model_file(MODEL, "onnx/model.onnx", None, lambda *_: None))
    given = {"input_ids": [[0, *tokens, 0]], "style": style[None], "speed": np.ones(1, np.float32)}
    ((expected,),), ((made, edges),) = (
        session.run(None, given),
        kokoro.network([Prompt(tokens, style)], trim_silence=False),
    )
    assert (len(made), len(edges), difference(made, expected) < 0.12) == (
        len(expected),
        len(tokens) + 1,
        True,
    )


@pytest.mark.parametrize("text", ["Pick it.", "Three of us"])
def test_skipping_the_silence_keeps_the_first_and_last_weak_phonemes(kokoro, text):
    tokens, style = inputs(text)
    ((whole, edges),), ((short, own),) = (
        kokoro.network([Prompt(tokens, style)], trim_silence=each) for each in (False, True)
    )
    start = edges[0] - own[0]
    padded = np.pad(short, (start, len(whole) - len(short) - start))
    expected, found = (
        np.abs(each).reshape(-1, 600).max(axis=1) / np.abs(each).max() for each in (whole, padded)
    )
    assert len(short) < 0.7 * len(whole)
    assert np.abs(20 * np.log10(found[expected > 0.01] / expected[expected > 0.01])).max() < 8


@pytest.mark.parametrize("device", DEVICES)
def test_sentence_in_a_batch_sounds_as_it_does_alone_on_the_cpu(kokoro, device):
    unit, request = kokoro if device == "cpu" else open_unit(device), SpeakRequest(text=" ".join(LINES))
    lines = [piece.input for _, piece in prepare(kokoro, speech_work(request, "af_heart"))]
    alone = [kokoro.run([line])[0] for line in lines]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unit, "max_tokens", 1000)
        together = unit.run(lines)
    for (one,), (other,) in zip(together, alone, strict=True):
        assert (len(one.samples), difference(one.samples, other.samples) < 0.05) == (len(other.samples), True)
        assert one.edges == pytest.approx(other.edges, abs=600)


@pytest.mark.parametrize(
    ("locale", "text", "expected"),
    [
        ("en-us", 'A little boy said, "Go now!"', "ɐ lˈɪTᵊl bˈY sˈɛd, “ɡˌO nˈW!”"),
        ("en-gb", "No, my dear judge.", "nˈQ, mI dˈɪə ʤˈʌʤ."),
        ("es", "¿Mucho? 3,5", "mˈuʧo? tɾˈes koma θˈinko"),
        ("it", "Grazie", "ɡrˈaʦje"),
        ("pt-br", "O que é um", "ʊ ky ɛ u\u0303ŋ"),
    ],
)
def test_phonemes_are_those_that_the_model_was_trained_on(locale, text, expected):
    assert phonemes.from_text(locale, text) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("voice", "language", "text", "expected"),
    [
        (
            "af_heart",
            "en",
            "His ZIP code is 90210. It is a sensi-\ntive mat-\nter.",
            ["90210", "sensitivematter"],
        ),
        ("bm_george", "en", "Open the Zyntriq for 25 minutes.", ["openthewindow", "25"]),
        (
            "ef_dora",
            "es",
            "El tren de la mañana cuesta 45 € y tarda 20 min.",
            ["trendelamañana", "45", "20minutos"],
        ),
        ("ff_siwis", "fr", "Nous marchons 12 km avec 35 enfants.", ["marchons", "12", "35enfants"]),
        ("if_sara", "it", "La mia casa ha 48 finestre.", ["lamiacasa", "48"]),
        ("pf_dora", "pt", "O livro novo custa R$50.", ["livronovo", "50"]),
    ],
)
def test_whisper_transcribes_each_language_with_its_numbers(kokoro, whisper, voice, language, text, expected):
    speech, _ = speak(kokoro, text, voice)
    transcript = transcribe(whisper, speech.audio, language=language).text
    assert [each for each in expected if each not in "".join(words(transcript))] == [], transcript
    assert (speech.sample_rate, speech.warnings) == (24_000, [])


def test_hindi_is_recognised_as_hindi_and_its_numbers_are_read(kokoro, whisper):
    speech, _ = speak(kokoro, "नमस्ते, आज मौसम बहुत अच्छा है और मेरे पास ₹50 हैं।", "hf_alpha")
    assert (transcribe(whisper, speech.audio).language in ("hi", "ur"), speech.warnings) == (True, [])
    assert phonemes.from_text("hi", "50") == "pəcˈaːs"


def test_ipa_and_a_respelling_are_spoken_and_the_jobs_own_wins(kokoro, whisper):
    said = {"zyntriq": "/ˈɡɑːr.dən/", "Qvx": "table"}
    speech, _ = speak(kokoro, "The Qvx is in the Zyntriq, by the wall.", "af_heart", pronunciations=said)
    assert words(transcribe(whisper, speech.audio).text) == words("The table is in the garden by the wall")


def test_blend_lies_between_its_voices(kokoro):
    part = text_part(SpeakRequest(text="Hi"))
    heart, sky, blend = (
        kokoro.styles_of(kokoro.processor.voice_model(part, each).voice)
        for each in ("af_heart", "af_sky", "af_heart(3)+af_sky")
    )
    assert np.allclose(blend, 0.75 * heart + 0.25 * sky, atol=1e-6)


def test_same_text_sounds_the_same_with_or_without_words_and_they_are_where_whisper_times_them(
    kokoro, whisper
):
    (plain, _), (timed, _) = (speak(kokoro, media.FIRST, "af_heart", words=each) for each in (False, True))
    assert (plain.segments, Path(plain.audio).read_bytes()) == ([], Path(timed.audio).read_bytes())
    transcript = transcribe(whisper, timed.audio, words=True)
    assert jiwer.wer(words(media.FIRST), words(transcript.text)) == 0
    pairs = zip(
        timed.segments[0].words, (word for each in transcript.segments for word in each.words), strict=True
    )
    assert statistics.median(abs(own.end - other.end) for own, other in pairs) < 0.1


def test_folder_offers_its_voices_but_those_of_japanese_and_mandarin(tmp_path):
    def offered(folder):
        return read_unit({"kind": "kokoro", "model": MODEL, "voices_dir": str(folder)}).built_in_voices

    assert (offered(kokoro_voices()), len(list(kokoro_voices().iterdir()))) == (KOKORO_VOICES, 54)
    (tmp_path / "bf_mine.bin").write_bytes(b"short")
    assert offered(tmp_path) == ["bf_mine"]
    with pytest.raises(FleetError, match="load_failed: .*bf_mine.bin is not a Kokoro voice"):
        load(MODEL, "kokoro", voices_dir=str(tmp_path))
    with pytest.raises(FleetError, match="load_failed: The voices_dir .* has no af_heart.bin"):
        load(MODEL, "kokoro", voices_dir=str(tmp_path / "absent"))
