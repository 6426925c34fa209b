"""Audio as people really save it gives the clean file's words, through the real model."""

import shutil
import struct
import subprocess

import numpy as np
import pytest

from rig import media, words
from rig.media import FIRST, SECOND, TEXT, hiss, save, sentence, silence, speech
from rig.units import transcribe


def wav_with_size(path, size):
    data = bytearray(save(path, speech()).read_bytes())
    struct.pack_into("<I", data, 4, size)
    struct.pack_into("<I", data, data.index(b"data") + 4, size)
    path.write_bytes(data)


def changing_rate(path, codec, format):
    options = {"write_xing": "0", "id3v2_version": "0"} if format == "mp3" else {}
    halves = [
        save(path, sentence(text), codec=codec, rate=rate, format=format, options=options).read_bytes()
        for text, rate in ((FIRST, 44_100), (SECOND, 22_050))
    ]
    path.write_bytes(b"".join(halves))


def end_to_end(path, **saving):
    path.write_bytes(b"".join(save(path, sentence(text), **saving).read_bytes() for text in (FIRST, SECOND)))


def amr(path):
    if not shutil.which("sox"):
        pytest.skip("making AMR needs sox")
    wav = save(path.with_suffix(".wav"), speech())
    # -D turns off sox's dither, which is random.
    subprocess.run(["sox", "-D", wav, "-r", "8000", "-t", "amr-nb", "-C", "7", path], check=True)


def one_speaker_each(path):
    left = np.concatenate([sentence(FIRST), 0 * sentence(SECOND)])
    save(path, left, 0.3 * (speech() - left))


def after_a_beep(path):
    beep = np.sin(np.arange(3_000) * 0.4) * 0.9
    save(path, np.concatenate([beep, speech()[3_000:] / 100]))


def joined_unlike(path):
    first = save(path, sentence(FIRST), codec="libopus").read_bytes()
    path.write_bytes(first + save(path, sentence(SECOND), sentence(SECOND), codec="libopus").read_bytes())


def unclosed_rf64(path):
    data = bytearray(save(path, speech(), options={"rf64": "always"}).read_bytes())
    data[20:44] = bytes(24)
    path.write_bytes(data)


def surround(path):
    noise = hiss(len(speech()) / media.RATE, 0.02)
    save(path, noise, noise[::-1], speech(), 10 * noise, 0 * noise, 0 * noise, codec="ac3", rate=48_000)


FILES = {
    "clean.wav": lambda path: save(path, speech()),
    "unclosed-zero.wav": lambda path: wav_with_size(path, 0),
    "unclosed-stale.wav": lambda path: wav_with_size(path, 32_000),
    "unclosed-streamed.wav": lambda path: wav_with_size(path, 0xFFFF_FFFF),
    "unclosed-sox.wav": lambda path: wav_with_size(path, 0x7FFF_F000),
    "24-bit-96k.wav": lambda path: save(path, speech(), codec="pcm_s24le", rate=96_000),
    "float-far-outside.wav": lambda path: save(path, 32_768 * speech(), codec="pcm_f32le"),
    "40-db-quiet.wav": lambda path: save(path, speech() / 100),
    "quiet-with-a-click.wav": lambda path: save(path, np.concatenate([np.ones(40), speech()[40:] / 100])),
    "quiet-after-a-beep.wav": after_a_beep,
    "quiet-second-speaker.wav": lambda path: save(
        path, np.concatenate([sentence(FIRST), sentence(SECOND) / 100])
    ),
    "hiss-on-the-right.wav": lambda path: save(path, speech() / 20, hiss(len(speech()) / media.RATE, 0.2)),
    "unclosed-rf64.wav": unclosed_rf64,
    "joined.wav": end_to_end,
    "joined-mono-and-stereo.opus": joined_unlike,
    "really-mp3.ulaw": lambda path: save(
        path, speech(), codec="libmp3lame", format="mp3", options={"id3v2_version": "0"}
    ),
    "offset.wav": lambda path: save(path, speech() / 20 + 0.5),
    "mu-law.wav": lambda path: save(path, speech(), codec="pcm_mulaw", rate=8_000),
    "a-law.wav": lambda path: save(path, speech(), codec="pcm_alaw", rate=8_000),
    "raw.ulaw": lambda path: save(path, speech(), codec="pcm_mulaw", rate=8_000, format="mulaw"),
    "RAW.ALAW": lambda path: save(path, speech(), codec="pcm_alaw", rate=8_000, format="alaw"),
    "really-a-wav.ulaw": lambda path: save(path, speech(), format="wav"),
    "phone.amr": amr,
    "note.opus": lambda path: save(path, speech(), codec="libopus", rate=48_000),
    "joined.opus": lambda path: end_to_end(path, codec="libopus"),
    "joined.mp3": lambda path: end_to_end(path, codec="libmp3lame", rate=44_100, picture="cover"),
    "cover.mp3": lambda path: save(path, speech(), codec="libmp3lame", rate=44_100, picture="cover"),
    "index-at-end.m4a": lambda path: save(path, speech(), codec="aac", rate=44_100),
    "browser.webm": lambda path: save(path, speech(), codec="libopus", rate=48_000, options={"live": "1"}),
    "changing-rate.mp3": lambda path: changing_rate(path, "libmp3lame", "mp3"),
    "changing-rate.aac": lambda path: changing_rate(path, "aac", "adts"),
    "changing-rate.ts": lambda path: changing_rate(path, "aac", "mpegts"),
    "inverted.wav": lambda path: save(path, speech(), -speech()),
    "left-silent.wav": lambda path: save(path, 0 * speech(), speech()),
    "one-speaker-each.wav": one_speaker_each,
    "surround.ac3": surround,
    "really-flac.mp3": lambda path: save(path, speech(), codec="flac", format="flac"),
    "really-mp3.m3u8": lambda path: save(path, speech(), codec="libmp3lame", format="mp3"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_file_gives_the_clean_words(whisper, tmp_path, name):
    FILES[name](tmp_path / name)
    result = transcribe(whisper, tmp_path / name)
    assert words(result.text) == words(TEXT)
    assert result.duration == pytest.approx(len(speech()) / media.RATE, abs=0.25)
    assert (result.language, result.warnings) == ("en", [])


@pytest.mark.parametrize("name", ["late.mp4", "late.mkv", "late.ts"])
def test_video_keeps_its_own_clock_when_the_audio_starts_late(whisper, tmp_path, name):
    path = save(tmp_path / name, speech(), codec="aac", rate=44_100, picture="video", delay=12)
    result = transcribe(whisper, path)
    assert words(result.text) == words(TEXT)
    assert result.segments[0].start == pytest.approx(12.25, abs=0.3)
    assert result.warnings == []


@pytest.mark.parametrize("before", [silence, lambda seconds: hiss(seconds, 0.002)])
def test_speech_after_45_seconds_of_silence_keeps_its_time_and_language(whisper, tmp_path, before):
    result = transcribe(whisper, save(tmp_path / "late.wav", np.concatenate([before(45), speech()])))
    assert (words(result.text), result.language) == (words(TEXT), "en")
    assert result.segments[0].start == pytest.approx(45.25, abs=0.3)


@pytest.mark.parametrize(
    "samples",
    [silence(40), hiss(40), hiss(20, 0.0003), np.sin(np.arange(20 * 16_000) * 0.17) / 2, hiss(0.01)],
    ids=["silence", "hiss", "faint-hiss", "tone", "10-ms"],
)
def test_no_speech_gives_no_words(whisper, tmp_path, samples):
    result = transcribe(whisper, save(tmp_path / "nothing.wav", samples))
    assert (result.text, result.segments, result.language, result.warnings) == ("", [], None, [])
    assert result.duration == pytest.approx(len(samples) / media.RATE)
