import io
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import av
import numpy as np
import pytest

from rig import media
from rig.units import source
from speechfleet.contract import FleetError
from speechfleet.worker.audio.decoding.length import measure
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.loudness import LoudnessVad
from speechfleet.worker.audio.parts import PartReader
from speechfleet.worker.audio.samples import RATE
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.audio.windows import cut_windows

LOUDNESS = LoudnessVad()
MP3 = {"codec": "mp3", "rate": 22_050}
NO_XING = {"options": {"write_xing": "0"}}


@pytest.fixture(scope="module")
def talk():
    return np.tile(media.speech(), 26)


class Watched:
    """A measured source that counts how often its file is opened and how many bytes are read, and can fail."""

    def __init__(self, path):
        self.size, self.opened, self.bytes_read = path.stat().st_size, 0, 0
        #: `error` is raised once, by the first read that reaches the byte offset `fails_at`.
        self.error, self.fails_at = None, 0
        watched = self

        class File(io.FileIO):
            def read(self, count):
                if watched.error and self.tell() + count > watched.fails_at:
                    error, watched.error = watched.error, None
                    raise error
                watched.bytes_read += len(data := super().read(count))
                return data

        def open_file():
            self.opened += 1
            return File(path)

        self.source = Source(path.name, open_file, measure(source(path)))


def read_in_order(measured):
    """Every part, and the first that lies beyond the end."""
    with closing(PartReader(measured)) as reader:
        parts = [reader.read(0, LOUDNESS)]
        while parts[-1].place != "beyond":
            parts.append(reader.read(len(parts), LOUDNESS))
        return parts


def check_seeking(path, *, seeks=True, error=0.0):
    """Check that a new reader for each part, and one that reads backwards, match a reader that goes in order."""
    measured = Watched(path).source
    expected = read_in_order(measured)
    assert len(expected) > 2
    with closing(PartReader(measured)) as backwards:
        for part, one in reversed(list(enumerate(expected))):
            with closing(PartReader(measured)) as new:
                found = new.read(part, LOUDNESS), backwards.read(part, LOUDNESS)
            for other in found:
                assert (other.place, other.warnings) == (one.place, one.warnings)
                if one.place != "beyond":
                    assert (other.start, other.end) == (one.start, one.end)
                    assert (other.samples - one.samples).std() <= error * one.samples.std()
    assert backwards.is_seekable == seeks
    return expected


def spoil(path, junk):
    data = bytearray(path.read_bytes())
    at = len(data) // 5
    data[at : at + len(junk)] = junk
    path.write_bytes(data)


def variable_rate_mp3(path, samples):
    """Save an MP3 with frames of several bit rates, and no Xing frame to announce that."""
    with av.open(str(path), "w", options={"write_xing": "0"}) as container:
        stream = container.add_stream("mp3", RATE, {"abr": "1", "b": "32k"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.wav", "pcm_s16le", RATE), ("a.mp3", "mp3", 22_050), ("a.m4a", "aac", 11_025)],
)
def test_parts_of_different_workers_join_to_the_whole_with_seams_in_pauses(tmp_path, talk, name, codec, rate):
    path, parts = media.save(tmp_path / name, talk, codec=codec, rate=rate), []
    whole, seams, vad = np.concatenate(list(Recording(source(path)))), {}, SileroVad()
    for part in (3, 1, 4, 0, 2):
        with closing(PartReader(Watched(path).source, seams.setdefault)) as reader:
            parts.append(reader.read(part, vad))
    assert [each.place for each in parts] == ["last", "middle", "beyond", "middle", "middle"]
    position = 0
    for decoded in sorted(parts[:2] + parts[3:], key=lambda each: each.start):
        assert round(decoded.start * RATE) == position
        there = whole[position : position + len(decoded.samples) - 1]
        assert np.corrcoef(there, decoded.samples[: len(there)])[0, 1] > 0.999
        assert not position or whole[position - 400 : position + 400].std() < 0.1 * whole.std()
        position += len(decoded.samples)
    assert position == pytest.approx(len(whole), abs=1)


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("a.wav", {}),
        ("a.wav", {"codec": "pcm_u8", "rate": 11_025}),
        ("a.aiff", {"codec": "pcm_s24be"}),
        ("a.ulaw", {"codec": "pcm_mulaw", "rate": 8_000, "format": "mulaw"}),
        ("a.flac", {"codec": "flac", "rate": 22_050}),
        ("a.m4a", {"codec": "alac"}),
        ("a.mp3", {"codec": "mp3", "rate": 44_100}),
        ("a.mp3", {"codec": "mp3", "rate": 8_000, "picture": "cover"}),
        ("a.mp3", MP3 | NO_XING),
    ],
    ids=str,
)
def test_reader_seeks_to_the_very_samples_without_reading_those_before(tmp_path, talk, name, saving):
    check_seeking(path := media.save(tmp_path / name, talk, **saving))
    watched = Watched(path)
    with closing(PartReader(watched.source)) as reader:
        reader.read(3, LOUDNESS)
    assert watched.bytes_read < watched.size / 3 + 300_000


@pytest.mark.parametrize(
    ("name", "saving", "error"),
    [
        ("a.opus", {"codec": "libopus"}, 0.01),
        ("a.webm", {"codec": "libopus"}, 0.01),
        ("a.mkv", {"codec": "aac", "rate": 11_025}, 0.05),
        ("a.m4a", {"codec": "aac", "rate": 11_025}, 0.05),
    ],
    ids=str,
)
def test_reader_seeks_to_the_very_time_in_a_codec_with_a_long_memory(tmp_path, talk, name, saving, error):
    check_seeking(media.save(tmp_path / name, talk, **saving), error=error)


@pytest.mark.parametrize(
    "junk", [bytes(9_000), np.random.default_rng(1).bytes(9_000)], ids=["zeros", "noise"]
)
@pytest.mark.parametrize(
    ("name", "saving", "error"),
    [("a.mp3", MP3, 0), ("a.flac", {"codec": "flac"}, 0), ("a.opus", {"codec": "libopus"}, 0.01)],
    ids=["mp3", "flac", "opus"],
)
def test_seek_past_damage_finds_the_same_samples(tmp_path, talk, name, saving, error, junk):
    spoil(path := media.save(tmp_path / name, talk, **saving), junk)
    parts = check_seeking(path, error=error)
    assert [bool(part.warnings) for part in parts] == [True, False, False, False, False]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_seek_in_an_mp3_of_variable_bit_rate_finds_the_same_samples(tmp_path, talk, is_damaged):
    path = variable_rate_mp3(tmp_path / "a.mp3", talk)
    with av.open(str(path)) as container:
        assert len({packet.size for packet in container.demux()}) > 4
    spoil(path, bytes(3_000 * is_damaged))
    check_seeking(path)


def test_seek_in_joined_mp3s_counts_no_tag_as_audio_and_follows_the_rate(tmp_path, talk):
    path = tmp_path / "a.mp3"
    files = [
        media.save(path, talk[: 70 * RATE], codec="mp3", rate=rate, picture="cover", **NO_XING).read_bytes()
        for rate in (22_050, 16_000, 22_050)
    ]
    path.write_bytes(b"".join(each + b"TAG" + bytes(125) for each in files))
    parts = check_seeking(path)
    assert parts[-1].start == pytest.approx(210, abs=0.4)
    assert not any(part.warnings for part in parts)


@pytest.mark.parametrize(
    ("name", "codec", "seeks"),
    [("a.wav", "pcm_s16le", True), ("a.mp3", "mp3", True), ("a.flac", "flac", False)],
)
def test_parts_that_a_cut_file_still_promises_lie_beyond_its_end(tmp_path, talk, name, codec, seeks):
    path = media.save(tmp_path / name, talk, codec=codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *_, last, _ = check_seeking(path, seeks=seeks)
    assert last.warnings[-1].end == pytest.approx(len(talk) / RATE, abs=0.01)
    with closing(PartReader(Watched(path).source)) as reader:
        beyond = reader.read(3, LOUDNESS)
    assert (beyond.place, beyond.start) == ("beyond", pytest.approx(last.end, abs=0.001))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.opus", "libopus")]
)
def test_joined_files_whose_timestamps_start_again_are_read_forward(tmp_path, talk, name, codec):
    path = tmp_path / name
    halves = [media.save(path, talk[at * RATE :][: 75 * RATE], codec=codec).read_bytes() for at in (0, 3)]
    path.write_bytes(b"".join(halves))
    assert check_seeking(path, seeks=False)[-1].start == pytest.approx(150, abs=0.1)


def test_wandering_timestamps_are_not_trusted_for_a_seek(tmp_path, talk):
    regular = media.save(tmp_path / "regular.mka", talk, codec="flac")
    with av.open(str(regular)) as old, av.open(str(path := tmp_path / "a.mka"), "w") as new:
        stream = new.add_stream_from_template(old.streams.audio[0])
        for number, packet in enumerate(each for each in old.demux() if each.size):
            packet.pts = packet.dts = packet.pts + 9 * (number % 3)
            packet.stream = stream
            new.mux(packet)
    check_seeking(path, seeks=False)


def test_seek_mixes_channels_as_reading_from_the_start_does(tmp_path, talk):
    """The right channel is inverted, and which of the two is louder changes."""
    fade = np.linspace(0.2, 1, len(talk), dtype=np.float32)
    parts = check_seeking(media.save(tmp_path / "a.wav", talk * fade, -talk * fade[::-1], rate=22_050))
    assert np.corrcoef(np.concatenate([part.samples for part in parts])[: len(talk)], talk)[0, 1] > 0.99


@pytest.mark.parametrize("name", ["a.wav", "a.caf"])
def test_threads_that_read_in_any_order_read_the_file_about_once(tmp_path, talk, name):
    watched = Watched(media.save(tmp_path / name, np.tile(talk, 2)))
    expected = read_in_order(watched.source)[:7]
    watched.opened = watched.bytes_read = 0
    order = (3, 6, 1, 0, 5, 2, 4)
    with closing(PartReader(watched.source)) as reader, ThreadPoolExecutor(8) as threads:
        found = dict(zip(order, threads.map(lambda part: reader.read(part, LOUDNESS), order), strict=True))
    assert all(np.array_equal(found[part].samples, one.samples) for part, one in enumerate(expected))
    assert watched.opened <= 1 + reader.is_seekable
    assert watched.bytes_read < 1.1 * watched.size


def test_preempted_part_is_read_again_from_memory(tmp_path):
    watched = Watched(media.save(tmp_path / "a.caf", media.hiss(400)))
    with closing(PartReader(watched.source)) as reader:
        parts = [reader.read(part, LOUDNESS) for part in range(5)]
        for finished in (0, 1, 3, 4):
            reader.forget(finished)
        before = watched.bytes_read
        assert np.array_equal(reader.read(2, LOUDNESS).samples, parts[2].samples)
        assert (reader.is_seekable, watched.bytes_read) == (False, before)
        assert np.array_equal(reader.read(0, LOUDNESS).samples, parts[0].samples)


@pytest.mark.parametrize(("forgets", "max_minutes"), [(True, 4), (False, 16)])
def test_memory_stays_flat(tmp_path, forgets, max_minutes):
    with (path := tmp_path / "a.ulaw").open("wb") as file:
        file.truncate(40 * 60 * 8_000)
    with closing(PartReader(Watched(path).source)) as reader:
        tracemalloc.start()
        for part in range(39):
            reader.read(part, LOUDNESS)
            if forgets:
                reader.forget(part)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < max_minutes * 60 * RATE * 4


def test_seams_that_others_agreed_on_are_kept(tmp_path, talk):
    seams = {1: 55 * RATE, 2: 125 * RATE, 3: None}
    with closing(
        PartReader(Watched(media.save(tmp_path / "a.wav", talk)).source, seams.setdefault)
    ) as reader:
        parts = [reader.read(part, LOUDNESS) for part in (1, 2, 3)]
    assert [(part.start, part.end, part.place) for part in parts[:2]] == [
        (55, 125, "middle"),
        (125, len(talk) / RATE, "last"),
    ]
    assert parts[2].place == "beyond"


def test_damage_is_reported_by_its_own_part_at_its_true_time(tmp_path, talk):
    path = media.save(tmp_path / "a.flac", talk, codec="flac")
    data = bytearray(path.read_bytes())
    at = len(data) * 150 * RATE // len(talk)
    data[at : at + 20_000] = bytes(20_000)
    path.write_bytes(data)
    parts = check_seeking(path)[:-1]
    assert [[round(each.start, -1) for each in part.warnings] for part in parts] == [[], [], [150], []]
    assert parts[-1].end == pytest.approx(len(talk) / RATE, abs=0.01)


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.caf", "pcm_s16le")])
def test_error_of_the_file_is_neither_damage_nor_the_end(tmp_path, talk, name, codec):
    class Cancelled(BaseException):
        pass

    watched = Watched(media.save(tmp_path / name, talk, codec=codec))
    expected = read_in_order(watched.source)[2]
    errors = (FleetError("input_missing", "It is gone."), ConnectionResetError(), Cancelled())
    for error, share in itertools.product(errors, (0, 0.01, 0.5, 0.8)):
        watched.error, watched.fails_at = error, share * watched.size
        with closing(PartReader(watched.source)) as reader:
            with pytest.raises(type(error)):
                reader.read(2, LOUDNESS)
            again = reader.read(2, LOUDNESS)
        assert np.array_equal(again.samples, expected.samples)
        assert again.warnings == []


def test_stream_with_no_count_of_frames_is_measured_truly(tmp_path):
    samples = np.concatenate([media.silence(60), media.hiss(20)])
    assert measure(source(media.save(tmp_path / "a.aac", samples, codec="aac"))) == pytest.approx(80, abs=0.5)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.opus", "libopus")])
def test_recordings_joined_end_to_end_are_measured_together(tmp_path, name, codec):
    path = tmp_path / name
    path.write_bytes(
        b"".join(media.save(path, media.hiss(each, 0.1), codec=codec).read_bytes() for each in (3, 9, 5))
    )
    assert measure(source(path)) == pytest.approx(17, abs=0.2)


@pytest.mark.parametrize(
    "steady",
    [media.silence(9), media.hiss(9), np.float32(np.sin(np.arange(9 * RATE) * 2 * np.pi * 50 / RATE))],
    ids=["silence", "hiss", "hum"],
)
def test_loudness_leaves_out_steady_noise_but_not_speech_under_it(steady):
    assert not LoudnessVad().probabilities(steady).any()
    speech = media.sentence(media.FIRST)
    mixed = steady + np.pad(speech * np.float32(0.05 / speech.std()), (3 * RATE, 6 * RATE - len(speech)))
    (window,) = cut_windows(LoudnessVad().scan([mixed]), 40)
    assert 1 < window.start < 3.2 < 2.8 + len(speech) / RATE < window.end
