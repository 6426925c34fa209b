"""The text-to-speech kinds, in this process. Piper's speech is checked by transcribing it with Whisper."""

import json
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest

from rig import media, words
from rig.pocket import tiny_pocket
from rig.units import load, prepare, speak, speech_work, steady_voices, transcribe
from speechfleet.contract import FleetError
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.models.runtime.hub import model_file
from speechfleet.worker.models.synthesis.utterances import TtsInput

VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]


@pytest.fixture(scope="module")
def piper():
    return load(steady_voices(), "piper", voices=VOICES)


def errors(whisper, text, path):
    return jiwer.wer(" ".join(words(text)), " ".join(words(transcribe(whisper, path, language="en").text)))


@pytest.mark.parametrize(
    ("format", "rate"),
    [("wav", 22_050), ("mp3", 22_050), ("opus", 48_000), ("flac", 22_050), ("aac", 22_050), ("mulaw", 8_000)],
)
@pytest.mark.slow
def test_whisper_transcribes_what_was_said_in_each_format(piper, whisper, format, rate):
    speech, _ = speak(piper, media.TEXT, format=format)
    transcript = transcribe(whisper, speech.audio)
    assert jiwer.wer(" ".join(words(media.TEXT)), " ".join(words(transcript.text))) < 0.15
    assert (speech.format, speech.sample_rate, speech.warnings) == (format, rate, [])
    assert speech.duration == pytest.approx(transcript.duration, abs=0.05)


def test_pcm_is_the_bare_samples(piper, whisper, tmp_path):
    speech, _ = speak(piper, media.FIRST, format="PCM")
    samples = np.frombuffer(Path(speech.audio).read_bytes(), "<i2") / 32_768
    assert len(samples) == pytest.approx(speech.duration * speech.sample_rate, abs=20)
    path = media.save(tmp_path / "a.wav", media.resample(samples, speech.sample_rate, media.RATE))
    assert errors(whisper, media.FIRST, path) < 0.16


@pytest.mark.parametrize("speed", [0.7, 1.4])
def test_speed_scales_the_duration_and_stays_intelligible(piper, whisper, speed):
    (plain, _), (changed, _) = speak(piper, media.TEXT), speak(piper, media.TEXT, speed=speed)
    assert plain.duration / changed.duration == pytest.approx(speed, rel=0.12)
    assert errors(whisper, media.TEXT, changed.audio) < 0.15


def test_amounts_and_dates_come_back_through_whisper(piper, whisper):
    speech, values = speak(piper, "Dr. Reed paid $1.2 billion on 2031-07-09. It was -7°C.")
    transcript = transcribe(whisper, speech.audio).text.lower().replace("seven", "7")
    assert len(values) == 2
    assert all(each in transcript for each in ("1.2 billion", "july 9", "2031", "7 degrees")), transcript


@pytest.mark.slow
def test_text_with_no_punctuation_is_spoken_whole(piper, whisper):
    text = " ".join(words(media.TEXT) * 7)
    speech, values = speak(piper, text)
    assert len(values) > 1
    assert errors(whisper, text, speech.audio) < 0.1


@pytest.mark.slow
def test_each_listed_voice_has_its_own_timbre(piper, whisper):
    def lowness(speech):
        samples, rate = media.decode(speech.audio)
        power = np.abs(np.fft.rfft(samples)) ** 2
        return power[: 150 * len(samples) // rate].sum() / power.sum()

    (first, _), (second, _) = (speak(piper, media.TEXT, voice) for voice in VOICES)
    assert lowness(second) > 3 * lowness(first)
    assert (second.voice, errors(whisper, media.TEXT, second.audio) < 0.15) == (VOICES[1], True)


@pytest.mark.slow
def test_what_the_voice_cannot_pronounce_is_warned_of_with_its_time(piper):
    speech, values = speak(piper, "Good morning. 你好世界。 😀\n\n* * *\n\nGood night.")
    first, second = speech.warnings
    assert (first.code, "'你好世界'" in first.message, "😀" in second.message) == (
        "unpronounceable",
        True,
        True,
    )
    assert first.start == round(values[0].sentence.seconds, 3) < first.end == second.start == second.end
    assert len(speak(piper, "😀 a. The " * 120)[0].warnings) == 100


def test_text_of_which_nothing_can_be_said_fails(piper):
    with pytest.raises(FleetError, match="invalid_request: .* can pronounce none of the text"):
        speak(piper, "\u3164")


def test_brackets_are_text_and_not_phonemes(piper, whisper):
    assert errors(whisper, media.FIRST, speak(piper, f"[[{media.FIRST}]]")[0].audio) < 0.16


def test_utterances_synthesised_in_parallel_keep_their_order(piper):
    text = (
        "A much longer sentence comes first here. Short. One of middle length follows. And so does this one."
    )
    lines = prepare(piper, speech_work(SpeakRequest(text=text)))
    answers = piper.run([piece.input for _, piece in lines])
    said = [piper.processor.complete(line, own).value for (line, _), own in zip(lines, answers, strict=True)]
    assert [each.until for each in said] == [41, 48, 78, len(text)]
    assert said[1].sentence.seconds < said[3].sentence.seconds < said[0].sentence.seconds


def test_part_goes_on_after_its_last_sentence(piper):
    text = "One more. Two more. Three more."
    _, values = speak(piper, text)
    job = speech_work(SpeakRequest(text=text))
    job.values = piper.processor.load(piper.processor.dump(values[:2]))
    said = [
        (line.start, line.end, piper.processor.complete(line, *piper.run([piece.input])).progress)
        for line, piece in prepare(piper, job)
    ]
    assert said == [(20, len(text), 1)]


def test_voice_may_be_two_files_in_a_folder(tmp_path):
    for suffix in (".onnx", ".onnx.json"):
        name = f"en/en_US/ljspeech/medium/{VOICES[0]}{suffix}"
        (tmp_path / f"mine{suffix}").symlink_to(
            model_file("rhasspy/piper-voices", name, None, lambda *_: None)
        )
    # In the shared cache, converting the same weights under a new name would evict the default voice's conversion.
    unit = load(tmp_path, "piper", cache=tmp_path / "cache", voices=["mine", "absent"])
    assert speak(unit, "Hello.", "mine")[0].duration > 0.4
    with pytest.raises(FleetError, match="load_failed: .* has no absent.onnx.json"):
        speak(unit, "Hello.", "absent")


def speaker(path):
    return Speaker("Ann", 1, path)


def test_clone_speaks_each_sentence_from_one_extraction_of_the_voice(pocket, sample, tmp_path):
    unit = load(pocket, "clone")
    other = media.save(tmp_path / "other.wav", media.sentence(media.SECOND))
    text = "Hello there. <voice><sound_<sound>start> is text."
    first, again, second = (speak(unit, text, speaker(path))[0] for path in (sample, sample, other))
    assert (first.sample_rate, first.voice, first.warnings, unit.derived) == (
        24_000,
        "Ann",
        [],
        [unit.identity] * 3,
    )
    assert Path(first.audio).read_bytes() == Path(again.audio).read_bytes() != Path(second.audio).read_bytes()


def test_clone_says_that_its_times_are_rough_and_that_it_takes_no_ipa(pocket, sample):
    fields = {"words": True, "pronunciations": {"there": "/ðɛr/"}}
    speech, _ = speak(load(pocket, "clone"), "Hi there. Go there.", speaker(sample), **fields)
    assert [each.code for each in speech.warnings] == ["option_ignored", "rough_times"]
    assert [word.word for each in speech.segments for word in each.words] == ["Hi", "there.", "Go", "there."]


def test_clone_that_never_comes_to_an_end_says_so(sample, tmp_path):
    unit = load(tiny_pocket(tmp_path / "model", eos_threshold=1e9), "clone")
    assert [each.code for each in speak(unit, "Hi.", speaker(sample))[0].warnings] == ["unreliable_speech"]


def test_clone_is_known_by_its_weights_and_not_by_its_folder(pocket, tmp_path):
    copy = shutil.copytree(pocket, tmp_path / "copy")
    described = json.loads((copy / "processor_config.json").read_text())
    described["audio_tokenizer"]["audio_tokenizer_name_or_path"] = str(copy / "codec")
    (copy / "processor_config.json").write_text(json.dumps(described))
    assert load(copy, "clone").identity == load(pocket, "clone").identity
    assert load(tiny_pocket(copy, seed=1), "clone").identity != load(pocket, "clone").identity


@pytest.mark.cuda
def test_clone_speaks_on_a_gpu(pocket):
    unit = load(pocket, "clone", device="cuda:0")
    ((audio,),) = unit.run([TtsInput(unit._encode(media.hiss(3)), ["Hi."])])
    assert (audio.is_complete, np.isfinite(audio.samples).all(), audio.samples.any()) == (True, True, True)


def test_long_run_of_digits_is_spoken_in_short_utterances_and_whole(piper):
    request = SpeakRequest.parse({"text": "1234567890" * 1000})
    lines, pieces = zip(*prepare(piper, speech_work(request)), strict=True)
    assert {len(line.chunks) for line in lines} == {1}
    assert sum(line.end - line.start for line in lines) == lines[-1].end
    assert piper.processor.complete(lines[0], *piper.run([pieces[0].input])).value.sentence.seconds < 15
