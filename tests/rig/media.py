"""Synthesised speech and noise, and writers for the formats that users' recordings come in."""

from fractions import Fraction
from functools import cache

import av
import numpy as np

from rig import sample

RATE = 16_000
FIRST, SECOND = sample.SENTENCES
TEXT = f"{FIRST} {SECOND}"


def resample(samples, rate, to):
    frame = av.AudioFrame.from_ndarray(np.array([samples], np.float32), format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", to)
    return np.concatenate(
        [each.to_ndarray()[0] for each in resampler.resample(frame) + resampler.resample(None)]
    )


@cache
def sentence(text):
    return resample(sample.speak(sample.SENTENCES[text]), sample.RATE, RATE)


def speech():
    return np.concatenate([sentence(FIRST), sentence(SECOND)])


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def hiss(seconds, level=0.05):
    return np.float32(np.random.default_rng(1).normal(0, level, round(seconds * RATE)))


def save(path, *channels, codec="pcm_s16le", rate=RATE, format=None, options=None, picture=None, delay=0):
    """Write a recording. `picture` adds a "cover" or a "video", and `delay` is the audio's first timestamp."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}.get(len(channels))
    with av.open(str(path), "w", format=format, options=options or {}) as container:
        audio = container.add_stream(codec, rate=rate, layout=layout) if channels else None
        if codec == "wmav2":
            audio.bit_rate = 64_000
        if picture:
            _add_picture(container, picture, delay + len(channels[0]) / RATE if channels else 1)
        if audio:
            planes = np.stack([each if rate == RATE else resample(each, RATE, rate) for each in channels])
            for start in range(0, planes.shape[1], 4096):
                block = np.ascontiguousarray(planes[:, start : start + 4096], np.float32)
                frame = av.AudioFrame.from_ndarray(block, format="fltp", layout=layout)
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = start + delay * rate
                container.mux(audio.encode(frame))
            container.mux(audio.encode(None))
    return path


def save_tracks(path, **tracks):
    """Write a file with an audio track for each language tag. The first is the default track."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("aac", rate=RATE, layout="mono") for _ in tracks]
        for stream, language in zip(streams, tracks, strict=True):
            stream.metadata["language"] = language
            stream.disposition = av.stream.Disposition.default.value if stream is streams[0] else 0
        for stream, samples in zip(streams, tracks.values(), strict=True):
            frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="fltp", layout="mono")
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def _add_picture(container, kind, seconds):
    stream = container.add_stream("png" if kind == "cover" else "mpeg4", rate=5)
    stream.width = stream.height = 64
    stream.pix_fmt = "rgb24" if kind == "cover" else "yuv420p"
    if kind == "cover":
        stream.disposition = av.stream.Disposition.attached_pic.value
    for index in range(1 if kind == "cover" else round(5 * seconds)):
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), index, np.uint8), format="rgb24")
        frame.pts = index
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))


def decode(file, **options):
    """The samples and their rate. A wrong checksum or a frame out of place raises."""
    with av.open(file, **options) as container:
        stream = container.streams.audio[0]
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(stream)]), stream.rate


def chords(seconds, seed=0):
    """Plucked chords at an RMS of 1, two to a second."""
    dice, times = np.random.default_rng(seed), np.arange(2 * RATE) / RATE
    music = np.zeros(round(seconds * RATE) + len(times))
    for start in range(0, len(music) - len(times), RATE // 2):
        for pitch in dice.choice([110, 131, 147, 165, 196]) * np.array([1, 1.26, 1.5, 2]):
            for harmonic in range(1, 12):
                decay = np.exp(-times * (3 + harmonic / 2)) / harmonic
                music[start : start + len(times)] += decay * np.sin(
                    2 * np.pi * pitch * harmonic * times + dice.uniform(0, 6)
                )
    music = music[: -len(times)]
    return np.float32(music / music.std())
