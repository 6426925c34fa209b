"""MP3 is decoded without FFmpeg's demuxer, which these tests take as the reference."""

import av
import numpy as np
import pytest

from rig import media
from rig.units import source
from speechfleet.worker.audio.decoding.length import measure
from speechfleet.worker.audio.decoding.recording import Recording


def read(path, rate=media.RATE):
    recording = Recording(source(path), rate)
    return np.concatenate(list(recording)), recording.damage()


@pytest.mark.parametrize("xing", ["0", "1"])
@pytest.mark.parametrize("rate", [8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000])
def test_samples_and_length_are_ffmpegs_without_the_encoders_delay_and_padding(tmp_path, rate, xing):
    path = media.save(
        tmp_path / "a.mp3", media.hiss(2.1), codec="mp3", rate=rate, options={"write_xing": xing}
    )
    expected, _ = media.decode(str(path))
    samples, damage = read(path, rate)
    assert np.array_equal(samples, expected)
    assert damage == []
    assert measure(source(path)) == pytest.approx(len(expected) / rate, abs=0.001)


@pytest.mark.parametrize(
    ("offset", "junk"),
    [(0, bytes(2)), (2, b"\x62"), (6, b"\xe2" * 6), (50, bytes(5_000))],
    ids=["sync", "bit-rate", "side-information", "many-frames"],
)
def test_damage_at_a_constant_bit_rate_leaves_all_other_samples_as_they_were(tmp_path, offset, junk):
    path = media.save(tmp_path / "a.mp3", media.hiss(10), codec="mp3", rate=44_100)
    clean, _ = read(path)
    with av.open(str(path)) as container:
        at, time = [(each.pos, float(each.pts * each.time_base)) for each in container.demux() if each.size][
            150
        ]
    data = bytearray(path.read_bytes())
    data[at + offset : at + offset + len(junk)] = junk
    path.write_bytes(data)
    samples, ((start, end),) = read(path)
    assert start == pytest.approx(time, abs=0.06)
    assert len(samples) == len(clean)
    differing = np.flatnonzero(samples != clean) / media.RATE
    assert start - 0.01 < differing[0] <= differing[-1] < end + 0.2


@pytest.mark.parametrize("trailer", [b"TAG" + bytes(125), b"APETAGEX" + bytes(9_000), b"\n"], ids=len)
def test_what_follows_the_last_frame_is_neither_audio_nor_damage(tmp_path, trailer):
    path = media.save(tmp_path / "a.mp3", media.hiss(3), codec="mp3", options={"write_xing": "0"})
    clean, _ = read(path)
    path.write_bytes(path.read_bytes() + trailer)
    samples, damage = read(path)
    assert np.array_equal(samples, clean)
    assert damage == []


def test_audio_after_a_change_of_sample_rate_is_unbroken(tmp_path):
    path, bare = tmp_path / "a.mp3", {"write_xing": "0", "id3v2_version": "0"}
    first = media.save(path, media.silence(1), codec="mp3", rate=32_000, options=bare).read_bytes()
    expected, _ = read(media.save(path, media.hiss(3), codec="mp3", options=bare))
    path.write_bytes(first + path.read_bytes())
    assert np.array_equal(read(path)[0][-len(expected) :], expected)
