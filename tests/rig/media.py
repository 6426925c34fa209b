"""Synthesised speech, saved in the ways that people's tools save it."""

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
    """`picture` is "cover" or "video". `delay` starts the sound late on the container's clock."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}.get(len(channels))
    with av.open(str(path), "w", format=format, options=options or {}) as container:
        sound = container.add_stream(codec, rate=rate, layout=layout) if channels else None
        if codec == "wmav2":
            sound.bit_rate = 64_000
        if picture:
            _add_picture(container, picture, delay + len(channels[0]) / RATE if channels else 1)
        if sound:
            planes = np.stack([each if rate == RATE else resample(each, RATE, rate) for each in channels])
            for start in range(0, planes.shape[1], 4096):
                run = np.ascontiguousarray(planes[:, start : start + 4096], np.float32)
                frame = av.AudioFrame.from_ndarray(run, format="fltp", layout=layout)
                frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start + delay * rate
                container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return path


def save_tracks(path, **tracks):
    """A sound track for each language tag, of which the first is the default."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("aac", rate=RATE, layout="mono") for _ in tracks]
        for stream, language in zip(streams, tracks, strict=True):
            stream.metadata["language"] = language
            stream.disposition = av.stream.Disposition.default.value * (stream is streams[0])
        for stream, sound in zip(streams, tracks.values(), strict=True):
            frame = av.AudioFrame.from_ndarray(np.float32([sound]), format="fltp", layout="mono")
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
