import io
import shutil
import subprocess
import wave

import av
import numpy as np
import pytest

from rig import media
from speechfleet.store.files.joining import joiner_for
from speechfleet.worker.audio.encoding import change_speed, encode, output_rate


def tone(seconds, rate, hertz=440):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate))


def join(format, rate, runs, known=True):
    sentences = [encode(run, rate, format) for run in runs]
    joiner, count = joiner_for(format, output_rate(format, rate)), sum(count for _, count in sentences)
    head = joiner.head(count if known else None)
    return head + b"".join(joiner.body(data) for data, _ in sentences) + joiner.tail(), count


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("rate", [16_000, 22_050, 11_025])
@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "flac", "aac"])
def test_sentences_encoded_apart_decode_as_one_file(format, rate, known):
    data, count = join(format, rate, [tone(1.3, rate, hertz) for hertz in (300, 500, 700)], known)
    samples, found = media.decode(io.BytesIO(data))
    assert found == output_rate(format, rate)
    assert len(samples) == pytest.approx(count, abs=0.02 * found)
    assert [pitch(third, found) for third in np.array_split(samples, 3)] == pytest.approx(
        [300, 500, 700], abs=3
    )


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "flac"])
def test_file_says_how_long_it_is_and_can_be_sought_in(format):
    data, count = join(format, 22_050, [tone(4, 22_050, 200 + 20 * each) for each in range(30)])
    with av.open(io.BytesIO(data)) as container:
        rate = container.streams.audio[0].rate
        assert container.duration / av.time_base == pytest.approx(count / rate, abs=0.05)
        container.seek(round(25.4 / 30 * container.duration))
        frames = [
            frame.to_ndarray()[0] for frame, _ in zip(container.decode(audio=0), range(20), strict=False)
        ]
    assert pitch(np.concatenate(frames), rate) == pytest.approx(700, abs=5)


@pytest.mark.parametrize("first", [0, 126, 2_046, 65_534, 2**21 - 2])
def test_flac_is_lossless_and_numbered_in_order_however_long(first):
    joiner, samples = joiner_for("flac", 16_000), media.hiss(1152 * 3 / 16_000)
    joiner._frames = first
    data = joiner.head() + b"".join(joiner.body(encode(samples, 16_000, "flac")[0]) for _ in range(2))
    assert media.decode(io.BytesIO(data))[0].tobytes() == 2 * encode(samples, 16_000, "pcm")[0]
    with av.open(io.BytesIO(data)) as container:
        assert [frame.pts for frame in container.decode(audio=0)] == [
            1152 * (first + each) for each in range(6)
        ]


@pytest.mark.skipif(not shutil.which("sox"), reason="needs sox, which reads FLAC with its makers' library")
def test_another_decoder_reads_the_flac_without_complaint(tmp_path):
    data, count = join("flac", 22_050, [tone(5, 22_050)] * 3)
    (tmp_path / "a.flac").write_bytes(data)
    done = subprocess.run(["sox", "a.flac", "-t", "raw", "-"], capture_output=True, check=True)
    assert (len(done.stdout), done.stderr) == (2 * count, b"")


def test_wav_has_exact_sizes_until_they_no_longer_fit():
    data, count = join("wav", 22_050, [tone(1, 22_050)])
    with wave.open(io.BytesIO(data)) as file:
        assert (file.getnframes(), file.getframerate(), len(data)) == (count, 22_050, 44 + 2 * count)
    assert joiner_for("wav", 22_050).head(2**31) == joiner_for("wav", 22_050).head()


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    samples = change_speed(tone(2, 22_050), 22_050, speed)
    assert (len(samples), pitch(samples, 22_050)) == (round(44_100 / speed), pytest.approx(440, abs=4))
