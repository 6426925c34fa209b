"""Encoding one sentence in an output format. `store/files/joining.py` puts the sentences together."""

import io
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np

from speechfleet.contract.speech import FLAC_FRAME, OPUS_FRAME, SpeechFormat
from speechfleet.worker.audio.samples import Samples

_CODECS = {"mp3": "libmp3lame", "opus": "libopus", "aac": "aac", "flac": "flac", "mulaw": "pcm_mulaw"}
#: Bit rates are constant, so that a player can work out an MP3's duration from its size.
_BIT_RATES = {"mp3": 64_000, "opus": 32_000, "aac": 64_000}
_FIXED_RATES = {"opus": 48_000, "mulaw": 8_000}
_OPTIONS = {"flac": {"frame_size": str(FLAC_FRAME)}, "opus": {"compression_level": "5"}}


def output_rate(format: SpeechFormat, rate: int) -> int:
    """The sample rate nearest to `rate` that the format supports."""
    rates = av.Codec(_CODECS[format], "w").audio_rates if format in _CODECS else None
    return _FIXED_RATES.get(format) or min(rates or [rate], key=lambda each: abs(each - rate))


def encode(samples: Samples, rate: int, format: SpeechFormat, wanted: int | None = None) -> tuple[bytes, int]:
    """Returns the encoded bytes and the number of samples that they decode to.

    The output's sample rate is the supported one nearest to `wanted`, or to `rate` if none is wanted.
    """
    target_rate = output_rate(format, wanted or rate)
    pcm = np.rint(np.clip(resample(samples, rate, target_rate), -1, 1) * 32_767).astype("<i2")
    if format not in _CODECS:
        return pcm.tobytes(), len(pcm)
    file = io.BytesIO()
    # AAC packets need ADTS headers to be decoded alone. The other codecs' packets are returned bare.
    with av.open(file, "w", format="adts" if format == "aac" else "null") as container:
        stream = container.add_stream(_CODECS[format], target_rate, _OPTIONS.get(format), layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = _BIT_RATES.get(format, 0)
        if format == "flac":
            stream.format = "s16"
            pcm = np.pad(pcm, (0, -len(pcm) % FLAC_FRAME))
        packets = [
            each for each in stream.encode(_frame(pcm, "s16", target_rate)) + stream.encode(None) if each.size
        ]
        payloads = [bytes(packet) for packet in packets]
        frame_samples = stream.codec_context.frame_size
        container.mux(packets)
    if format in ("opus", "flac"):
        assert frame_samples == (OPUS_FRAME if format == "opus" else FLAC_FRAME)
        # Each packet gets a length prefix, so that `store/files/joining.py` can separate the packets and frame them.
        payloads = [len(payload).to_bytes(2) + payload for payload in payloads]
    sample_count = len(pcm) if format == "mulaw" else frame_samples * len(packets)
    return file.getvalue() or b"".join(payloads), sample_count


def resample(samples: Samples, rate: int, target_rate: int) -> Samples:
    if rate == target_rate:
        return samples
    resampler = av.AudioResampler("flt", "mono", target_rate)
    return _join(resampler.resample(_frame(samples, "flt", rate)) + resampler.resample(None))


def change_speed(samples: Samples, rate: int, speed: float) -> Samples:
    """Change the speed and keep the pitch."""
    if speed == 1:
        return samples
    graph = av.filter.Graph()
    # An `atempo` filter sounds good up to a factor of two, so a larger change is split between two filters.
    filter_count = 1 if 0.5 <= speed <= 2 else 2
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(speed ** (1 / filter_count))) for _ in range(filter_count)),
        graph.add("abuffersink"),
    ).configure()
    # Pad with silence, since `atempo` would otherwise hold back the audio's last few hundredths of a second.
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
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = 0
    return frame


def _join(frames: list[av.AudioFrame]) -> Samples:
    return np.concatenate(
        [np.zeros(0, np.float32), *(each.to_ndarray()[0] for each in frames)], dtype=np.float32
    )
