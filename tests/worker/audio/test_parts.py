import io

import numpy as np
import pytest

from rig import media
from rig.units import source
from speechfleet.contract import FleetError
from speechfleet.contract.passing import may_pass
from speechfleet.worker import inputs
from speechfleet.worker.audio.length import measure
from speechfleet.worker.audio.parts import PartReader
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.samples import RATE
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.source import Source


@pytest.fixture(scope="module")
def voice():
    return VoiceActivity()


@pytest.fixture(scope="module")
def talk():
    return np.tile(media.speech(), 26)


def read(reader, part, voice, meanwhile=lambda: None):
    return reader.read(part, voice, meanwhile)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.wav", "pcm_s16le", RATE), ("a.mp3", "mp3", 22_050), ("a.m4a", "aac", 11_025)],
)
def test_parts_of_different_workers_join_to_the_whole_with_seams_in_pauses(
    tmp_path, voice, talk, name, codec, rate
):
    path = media.save(tmp_path / name, talk, codec=codec, rate=rate)
    whole, seams = np.concatenate(list(Recording(source(path)))), {}
    parts = [read(PartReader(source(path), seams.setdefault), part, voice) for part in (3, 1, 4, 0, 2)]
    assert [each.place for each in parts] == ["last", "middle", "beyond", "middle", "middle"]
    position = 0
    for excerpt in sorted(parts[:2] + parts[3:], key=lambda each: each.start):
        assert round(excerpt.start * RATE) == position
        there = whole[position : position + len(excerpt.samples) - 1]
        # A resampler that starts late may be off by a fraction of a sample, and by no more.
        assert np.corrcoef(there, excerpt.samples[: len(there)])[0, 1] > 0.85
        assert not position or whole[position - 400 : position + 400].std() < 0.1 * whole.std()
        position += len(excerpt.samples)
    assert position == pytest.approx(len(whole), abs=1)


def test_reader_goes_back_and_keeps_its_way_when_interrupted(tmp_path, voice, talk):
    path, opened = media.save(tmp_path / "a.wav", talk), []
    reader = PartReader(Source("a.wav", lambda: opened.append(1) or path.open("rb")))

    def interrupt():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        read(reader, 2, voice, interrupt)
    third, once = read(reader, 2, voice), len(opened)
    assert (read(reader, 2, voice) is third, once) == (True, 1)
    assert read(reader, 1, voice).end == pytest.approx(third.start, abs=1e-9)
    reader.close()


def test_damage_is_reported_by_its_own_part_at_its_true_time(tmp_path, voice, talk):
    path = media.save(tmp_path / "a.flac", talk, codec="flac")
    data = bytearray(path.read_bytes())
    at = len(data) * 150 * RATE // len(talk)
    data[at : at + 20_000] = bytes(20_000)
    path.write_bytes(data)
    parts = [read(PartReader(source(path)), part, voice) for part in range(4)]
    assert [[round(each.start, -1) for each in part.warnings] for part in parts] == [[], [], [150], []]
    assert parts[-1].end == pytest.approx(len(talk) / RATE, abs=0.01)


def test_storage_that_fails_half_way_is_no_end_of_the_recording(tmp_path, voice, talk):
    path = media.save(tmp_path / "a.flac", talk, codec="flac")

    class Failing(io.FileIO):
        def read(self, size):
            if self.tell() > 1_000_000:
                raise ConnectionResetError
            return super().read(size)

    reader = PartReader(Source("a.flac", lambda: inputs._guarded("a.flac", lambda: Failing(path))))
    for _ in range(2):
        with pytest.raises(FleetError, match="input_missing") as raised:
            read(reader, 2, voice)
        assert may_pass(raised.value)


def test_stream_with_no_count_of_frames_is_measured_truly(tmp_path):
    sound = np.concatenate([media.silence(60), media.hiss(20)])
    assert measure(source(media.save(tmp_path / "a.aac", sound, codec="aac"))) == pytest.approx(80, abs=0.5)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.opus", "libopus")])
def test_recordings_joined_end_to_end_are_measured_together(tmp_path, name, codec):
    path = tmp_path / name
    path.write_bytes(
        b"".join(media.save(path, media.hiss(each, 0.1), codec=codec).read_bytes() for each in (3, 9, 5))
    )
    assert measure(source(path)) == pytest.approx(17, abs=0.2)
