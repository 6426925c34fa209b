import io
import tracemalloc
import wave

import av
import numpy as np
import pytest

from rig.units import source
from speechfleet.worker.audio.bleeping import bleeped_wav


def save(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return source(path)


def read(chunks):
    with av.open(io.BytesIO(b"".join(chunks))) as file:
        stream = file.streams.audio[0]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(stream)])
        return samples.reshape(-1, stream.channels), stream.rate


@pytest.mark.parametrize(("channels", "rate"), [(1, 8000), (2, 44_100), (3, 16_000), (6, 48_000)])
@pytest.mark.parametrize("beeps", [True, False])
def test_copy_differs_from_the_recording_only_in_the_spans(tmp_path, channels, rate, beeps):
    samples = np.random.default_rng(0).integers(-32_768, 32_768, (12 * rate + 7, channels), np.int16)
    spans = [(0, 0.5), (9.5, 10.5), (11.5, 99)]
    copy, copy_rate = read(bleeped_wav(save(tmp_path / "a.wav", samples, rate), spans, beeps=beeps))
    assert (copy.shape, copy_rate) == (samples.shape, rate)
    times = np.arange(len(samples)) / rate
    is_muted = np.any([(start <= times) & (times < end) for start, end in spans], axis=0)
    assert np.array_equal(copy[~is_muted], samples[~is_muted])
    middle = (times > 9.6) & (times < 10.4)
    tone = 3277 * np.sin(2 * np.pi * 1000 * times[middle]) * beeps
    assert np.abs(copy[middle] - tone[:, None]).max() <= 1
    assert np.abs(copy[is_muted]).max() <= 3277 * beeps


def test_memory_is_flat(tmp_path):
    recording = save(tmp_path / "a.wav", np.ones((1800 * 16_000, 1), np.int16), 16_000)
    tracemalloc.start()
    size = sum(map(len, bleeped_wav(recording, [(1, 1700)], beeps=True)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 4
