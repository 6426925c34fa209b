import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from rig import media
from rig.units import source
from speechfleet.contract import FleetError
from speechfleet.contract.transient import is_transient
from speechfleet.worker.audio import blocks
from speechfleet.worker.audio.decoders import Decoders
from speechfleet.worker.audio.length import measure
from speechfleet.worker.audio.loudness import LoudnessActivity
from speechfleet.worker.audio.mp3 import count_frames
from speechfleet.worker.audio.parts import PartReader
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.samples import RATE
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import cut_windows
from speechfleet.worker.jobs import inputs


@pytest.fixture(scope="module")
def voice():
    return VoiceActivity()


@pytest.fixture(scope="module")
def talk():
    return np.tile(media.speech(), 26)


@pytest.fixture(scope="module")
def processes():
    with closing(Decoders(3)) as decoders:
        decoders.note_time(1e200)
        yield decoders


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
        assert np.corrcoef(there, excerpt.samples[: len(there)])[0, 1] > 0.999
        assert not position or whole[position - 400 : position + 400].std() < 0.1 * whole.std()
        position += len(excerpt.samples)
    assert position == pytest.approx(len(whole), abs=1)


def test_reader_goes_back_and_keeps_its_way_when_interrupted(tmp_path, voice, talk, monkeypatch):
    monkeypatch.setattr(blocks, "_PASSING_SECONDS", 0)
    path, opened = media.save(tmp_path / "a.flac", talk, codec="flac"), []
    reader = PartReader(Source("a.flac", lambda: opened.append(1) or path.open("rb")))

    def interrupt():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        read(reader, 3, voice, interrupt)
    last, once = read(reader, 3, voice), len(opened)
    assert (read(reader, 3, voice) is last, once) == (True, 1)
    assert read(reader, 2, voice).end == pytest.approx(last.start, abs=1e-9)
    reader.close()


def test_parts_that_made_way_are_kept_until_others_have_taken_them(tmp_path):
    path, opened = media.save(tmp_path / "a.wav", media.hiss(400)), []
    with closing(PartReader(Source("a.wav", lambda: opened.append(1) or path.open("rb")))) as reader:
        first = [read(reader, part, LoudnessActivity()) for part in range(5)]
        for part in range(5):
            reader.leave(part)
        assert [read(reader, part, LoudnessActivity()) is first[part] for part in (0, 4)] == [True, True]
        assert (len(opened), sorted(reader._kept)) == (1, [0, 2, 3, 4])


def test_damage_is_reported_by_its_own_part_at_its_true_time(tmp_path, voice, talk):
    path = media.save(tmp_path / "a.flac", talk, codec="flac")
    data = bytearray(path.read_bytes())
    at = len(data) * 150 * RATE // len(talk)
    data[at : at + 20_000] = bytes(20_000)
    path.write_bytes(data)
    parts = [read(PartReader(source(path)), part, voice) for part in range(4)]
    assert [[round(each.start, -1) for each in part.warnings] for part in parts] == [[], [], [150], []]
    assert parts[-1].end == pytest.approx(len(talk) / RATE, abs=0.01)


@pytest.mark.parametrize("in_process", [False, True])
def test_storage_that_fails_half_way_is_no_end_of_the_recording(tmp_path, voice, talk, processes, in_process):
    path = media.save(tmp_path / "a.flac", talk, codec="flac")

    class Failing(io.FileIO):
        def read(self, size):
            if self.tell() > 1_000_000:
                raise ConnectionResetError
            return super().read(size)

    failing = Source("a.flac", lambda: inputs._guarded("a.flac", lambda: Failing(path)), seconds=200)
    reader = PartReader(failing, decoders=processes if in_process else None)
    for _ in range(2):
        with pytest.raises(FleetError, match="input_missing") as raised:
            read(reader, 2, voice)
        assert is_transient(raised.value)
    reader.close()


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


@pytest.mark.parametrize(
    ("name", "options", "is_damaged", "passes_quickly"),
    [
        ("a.mp3", {"codec": "mp3", "rate": 44_100}, False, True),
        ("a.mp3", {"codec": "mp3"}, True, True),
        ("a.mp3", {"codec": "mp3", "rate": 8_000, "picture": "cover"}, False, True),
        ("a.mkv", {"codec": "aac", "rate": 22_050}, False, True),
        ("a.opus", {"codec": "libopus"}, True, True),
        ("a.flac", {"codec": "flac"}, True, True),
        ("a.aac", {"codec": "aac"}, False, False),
    ],
)
def test_parts_that_are_read_at_once_by_processes_are_those_of_one_reader(
    tmp_path, talk, processes, name, options, is_damaged, passes_quickly
):
    path = media.save(tmp_path / name, talk, **options)
    if is_damaged:
        data = bytearray(path.read_bytes())
        data[len(data) // 5 : len(data) // 5 + 5000] = np.random.default_rng(1).bytes(5000)
        path.write_bytes(data)
    long, seams = replace(source(path), seconds=200), {}
    with closing(PartReader(long, seams.setdefault)) as alone:
        expected = [read(alone, part, LoudnessActivity()) for part in range(4)]
    with (
        closing(PartReader(long, seams.setdefault, decoders=processes)) as reader,
        ThreadPoolExecutor(3) as threads,
    ):
        found = [read(reader, 0, LoudnessActivity())]
        found += list(threads.map(lambda part: read(reader, part, LoudnessActivity()), (3, 1, 2)))
    with closing(blocks.Cursor(long, None)) as cursor:
        assert cursor.read(0).passes_quickly == passes_quickly
    assert any(each.warnings for each in expected) == is_damaged
    for one, other in zip(expected, sorted(found, key=lambda each: each.start), strict=True):
        assert (one.start, one.end, one.place, one.warnings) == (
            other.start,
            other.end,
            other.place,
            other.warnings,
        )
        assert np.corrcoef(one.samples, other.samples)[0, 1] > 0.99


def test_process_starts_only_under_load_and_is_replaced_when_killed(tmp_path, voice, talk):
    long, before = (
        replace(source(media.save(tmp_path / "a.wav", talk)), seconds=200),
        psutil.Process().children(),
    )
    with closing(Decoders(2)) as decoders, closing(PartReader(long, decoders=decoders)) as reader:
        first = read(reader, 0, voice)
        assert psutil.Process().children() == before
        decoders.note_time(1e200)
        second = read(reader, 1, voice)
        (process,) = set(psutil.Process().children()) - set(before)
        process.kill()
        third = read(reader, 2, voice)
    assert np.allclose(
        np.concatenate([first.samples, second.samples, third.samples]),
        talk[: round(third.end * RATE)],
        atol=1e-4,
    )
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    "steady",
    [media.silence(9), media.hiss(9), np.float32(np.sin(np.arange(9 * RATE) * 2 * np.pi * 50 / RATE))],
    ids=["silence", "hiss", "hum"],
)
def test_loudness_leaves_out_steady_sound_but_not_speech_under_it(steady):
    assert not LoudnessActivity().probabilities(steady).any()
    speech = media.sentence(media.FIRST)
    mixed = steady + np.pad(speech * np.float32(0.05 / speech.std()), (3 * RATE, 6 * RATE - len(speech)))
    (window,) = cut_windows(LoudnessActivity().scan([mixed]), 40)
    assert 1 < window.start < 3.2 < 2.8 + len(speech) / RATE < window.end


@pytest.mark.parametrize("rate", [8_000, 22_050, 48_000])
def test_mp3_is_passed_over_by_its_headers_to_the_very_sample(tmp_path, talk, monkeypatch, rate):
    def counting(data, most):
        counts.append((found := count_frames(data, most))[0])
        return found

    path, counts = media.save(tmp_path / "a.mp3", talk[: 150 * RATE], codec="mp3", rate=rate), []
    monkeypatch.setattr("speechfleet.worker.audio.recording.count_frames", counting)
    monkeypatch.setattr(blocks, "_PASSING_SECONDS", 99)
    with closing(blocks.Cursor(source(path), None)) as cursor:
        last = cursor.read(2)
    assert sum(counts) * (1152 if rate > 24_000 else 576) / rate == pytest.approx(138, abs=1)
    expected = np.concatenate(list(Recording(source(path))))[blocks.block_start(2) :]
    assert (len(last.samples), last.damage) == (len(expected), [])
    assert np.allclose(last.samples[:-999], expected[:-999], atol=1e-4)
