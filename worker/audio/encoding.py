"""Encoding one sentence in an output format. `store/files/joining.py` puts the sentences together."""

import io
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np

from speechfleet.contract.speech import FLAC_FRAME, OPUS_FRAME, SpeechFormat
from speechfleet.worker.audio.samples import Samples

_CODECS = {"mp3": "libmp3lame", "opus": "libopus", "aac": "aac", "flac": "flac", "mulaw": "pcm_mulaw"}
#: A steady rate lets a player work out an MP3's length from its size.
_BIT_RATES = {"mp3": 64_000, "opus": 32_000, "aac": 64_000}
_OWN_RATES = {"opus": 48_000, "mulaw": 8_000}
_OPTIONS = {"flac": {"frame_size": str(FLAC_FRAME)}, "opus": {"compression_level": "5"}}


def output_rate(format: SpeechFormat, rate: int) -> int:
    """The sample rate nearest to this one that the format supports."""
    rates = av.Codec(_CODECS[format], "w").audio_rates if format in _CODECS else None
    return _OWN_RATES.get(format) or min(rates or [rate], key=lambda each: abs(each - rate))


def encode(samples: Samples, rate: int, format: SpeechFormat, wanted: int | None = None) -> tuple[bytes, int]:
    """The bytes, and how many samples they decode to at the `output_rate` for `wanted`, or else for `rate`."""
    to = output_rate(format, wanted or rate)
    pcm = np.rint(np.clip(resample(samples, rate, to), -1, 1) * 32_767).astype("<i2")
    if format not in _CODECS:
        return pcm.tobytes(), len(pcm)
    file = io.BytesIO()
    # Only AAC's packets need a container's help to stand alone.
    with av.open(file, "w", format="adts" if format == "aac" else "null") as container:
        stream = container.add_stream(_CODECS[format], to, _OPTIONS.get(format), layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = _BIT_RATES.get(format, 0)
        if format == "flac":
            stream.format, pcm = "s16", np.pad(pcm, (0, -len(pcm) % FLAC_FRAME))
        packets = [each for each in stream.encode(_frame(pcm, "s16", to)) + stream.encode(None) if each.size]
        runs, frame = [bytes(each) for each in packets], stream.codec_context.frame_size
        container.mux(packets)
    if format in ("opus", "flac"):
        assert frame == (OPUS_FRAME if format == "opus" else FLAC_FRAME)
        runs = [len(run).to_bytes(2) + run for run in runs]
    return file.getvalue() or b"".join(runs), len(pcm) if format == "mulaw" else frame * len(packets)


def resample(samples: Samples, rate: int, to: int) -> Samples:
    if rate == to:
        return samples
    resampler = av.AudioResampler("flt", "mono", to)
    return _join(resampler.resample(_frame(samples, "flt", rate)) + resampler.resample(None))


def change_speed(samples: Samples, rate: int, speed: float) -> Samples:
    """Change the speed and keep the pitch."""
    if speed == 1:
        return samples
    graph = av.filter.Graph()
    # One filter is good for a factor of two.
    steps = 1 if 0.5 <= speed <= 2 else 2
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(speed ** (1 / steps))) for _ in range(steps)),
        graph.add("abuffersink"),
    ).configure()
    # The filter keeps back the last few hundredths of a second.
    graph.push(_frame(np.pad(samples, (0, rate // 2)), "flt", rate))
    graph.push(None)
    return _join(list(_pull(graph)))[: round(len(samples) / speed)]


def _pull(graph: av.filter.Graph) -> Iterator[av.AudioFrame]:
    while True:
        try:
            frame = graph.pull()
        except av.EOFError:
            return
        assert isinstance(frame, av.AudioFrame)
        yield frame


def _frame(samples: np.ndarray, format: str, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format=format, layout="mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    return frame


def _join(frames: list[av.AudioFrame]) -> Samples:
    return np.concatenate(
        [np.zeros(0, np.float32), *(each.to_ndarray()[0] for each in frames)], dtype=np.float32
    )
