import http.server
import struct
import threading
import wave

import numpy as np
import pytest

from rig.media import RATE, hiss, save
from rig.units import references, source
from speechfleet.contract import FleetError
from speechfleet.worker.audio.decoding.length import measure
from speechfleet.worker.audio.decoding.recording import Recording


def read(path):
    recording = Recording(source(path))
    return np.concatenate(list(recording)), recording


def refusal(path):
    with pytest.raises(FleetError) as caught:
        measure(source(path)), read(path)
    assert path.name in caught.value.message
    return caught.value


def test_every_real_format_reads_with_its_true_length(speech):
    rows = references(speech / "formats")
    lengths = {row["file"]: read(speech / "formats" / row["file"])[1].seconds for row in rows}
    assert lengths == pytest.approx({row["file"]: float(row["seconds"]) for row in rows}, abs=0.002)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html><body>" + b"Please sign in. " * 500, "web page"),
        (b"just some notes\n" * 300, "not audio"),
        (b"RIFF\0\0", "not audio"),
    ],
    ids=["empty", "page", "text", "stub"],
)
def test_what_is_not_audio_is_bad_audio(tmp_path, content, reason):
    (path := tmp_path / "call.mp3").write_bytes(content)
    error = refusal(path)
    assert error.code == "bad_audio"
    assert reason in error.message


def test_video_without_audio_is_bad_audio(tmp_path):
    assert refusal(save(tmp_path / "mute.mp4", picture="video")).args == (
        "bad_audio",
        "mute.mp4 has no audio track.",
    )


@pytest.mark.parametrize("name", ["list.mp3", "list.m3u8", "list.ffconcat"])
@pytest.mark.parametrize(
    "template",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
    ],
)
def test_playlist_opens_no_other_file_or_address(tmp_path, name, template):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    save(tmp_path / "secret.mp3", hiss(2), codec="libmp3lame")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for target in ("secret.mp3", f"http://127.0.0.1:{server.server_port}/a.mp3"):
                (tmp_path / name).write_text(template.format(target))
                assert refusal(tmp_path / name).code == "bad_audio"
        finally:
            server.shutdown()
    assert asked == []


@pytest.mark.parametrize("junk", ["zeros", "noise"])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp3", "libmp3lame"), ("a.flac", "flac"), ("a.m4a", "aac"), ("a.aac", "aac"), ("a.opus", "libopus")],
)
def test_damage_is_skipped_with_its_times_and_later_audio_stays_on_time(tmp_path, name, codec, junk):
    samples = hiss(30, 0.02)
    samples[25 * RATE : 26 * RATE] *= 20
    data = bytearray(save(tmp_path / name, samples, codec=codec, rate=48_000).read_bytes())
    start, size = len(data) * 4 // 10, len(data) // 15
    data[start : start + size] = bytes(size) if junk == "zeros" else np.random.default_rng(0).bytes(size)
    (tmp_path / name).write_bytes(data)
    decoded, recording = read(tmp_path / name)
    assert 10.5 < recording.damage()[0][0] < 12.8
    assert 13.5 < recording.damage()[-1][1] < 15.5
    assert 20 + np.argmax(np.abs(decoded[20 * RATE :]) > 0.3) / RATE == pytest.approx(25, abs=0.3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.webm", "libopus")],
)
def test_file_that_was_cut_short_says_what_is_missing(tmp_path, name, codec):
    data = save(tmp_path / name, hiss(20), codec=codec).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    ((start, end),) = read(tmp_path / name)[1].damage()
    assert (start, end) == pytest.approx((10, 20), abs=0.6)


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libopus"), ("a.ts", "aac"), ("a.wma", "wmav2")])
def test_damage_that_a_demuxer_steps_over_is_reported(tmp_path, name, codec):
    data = bytearray(save(tmp_path / name, hiss(30), codec=codec, rate=48_000).read_bytes())
    data[len(data) * 4 // 10 : len(data) // 2] = bytes(len(data) // 2 - len(data) * 4 // 10)
    (tmp_path / name).write_bytes(data)
    _, recording = read(tmp_path / name)
    assert recording.damage()[0][0] == pytest.approx(12, abs=1)
    assert recording.damage()[-1][1] > 14.5
    assert recording.seconds == pytest.approx(30, abs=0.3)


def test_tags_after_a_wavs_audio_are_not_played(tmp_path):
    path = save(tmp_path / "a.wav", hiss(1))
    path.write_bytes(path.read_bytes() + b"LIST" + struct.pack("<I", 16_000) + b"INFO" + bytes(15_996))
    assert read(path)[1].seconds == 1


def test_samples_that_are_no_numbers_count_as_damage(tmp_path):
    samples = hiss(3)
    samples[RATE : RATE + 1600] = np.nan
    decoded, recording = read(save(tmp_path / "a.wav", samples, codec="pcm_f32le"))
    assert np.isfinite(decoded).all()
    assert recording.damage() == [pytest.approx((1.0, 1.1), abs=0.0005)]


@pytest.mark.parametrize("name", ["day.wav", "day.ulaw"])
def test_more_than_24_hours_is_refused_without_decoding(tmp_path, name):
    header = save(tmp_path / "day.wav", hiss(0.1), codec="pcm_mulaw", rate=8_000).read_bytes()
    with (tmp_path / name).open("wb") as file:
        file.write(header if name.endswith("wav") else b"")
        file.truncate(25 * 3600 * 8_000)
    with pytest.raises(FleetError, match="24 hours") as caught:
        measure(source(tmp_path / name))
    assert caught.value.code == "too_large"


@pytest.mark.parametrize("count", [7, 8, 9, 16])
def test_every_one_of_many_channels_is_kept(tmp_path, count):
    channels = np.zeros((RATE, count), "<i2")
    channels[:, -1] = 3000
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((count, 2, RATE, 0, "NONE", ""))
        file.writeframes(channels.tobytes())
    assert read(tmp_path / "a.wav")[0].min() > 0.001
    apart = np.concatenate(list(Recording(source(tmp_path / "a.wav"), channels=count)))
    assert np.array_equal(apart * 2**15, channels)
