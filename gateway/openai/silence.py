"""A fifth of a second of silence in each audio format, built from fixed frames because the gateway has no FFmpeg."""

from speechfleet.contract.speech import FLAC_FRAME, OPUS_FRAME, SpeechFormat
from speechfleet.store.files.joining import OPUS_SILENCE, joiner_for, silent_flac_frame

_SAMPLE_RATE = 24_000
_SILENCE_SAMPLES = _SAMPLE_RATE // 5
#: An MPEG-2 layer III frame with no coefficients: mono, 24 kHz and 64 kbit/s.
_MP3_FRAME = bytes.fromhex("fff384c0").ljust(192, b"\0")
_MP3_FRAME_SAMPLES = 576
#: An ADTS header for mono AAC-LC at 24 kHz, and then a frame with no bands.
_AAC_FRAME = bytes.fromhex("fff15840017ffc") + bytes.fromhex("01402007")
_AAC_FRAME_SAMPLES = 1024


def silence(format: SpeechFormat) -> bytes:
    samples = _SILENCE_SAMPLES
    if format == "opus":  # Opus counts its samples at 48 kHz.
        audio = _length_prefixed([OPUS_SILENCE] * (2 * samples // OPUS_FRAME))
    elif format == "flac":
        samples -= samples % FLAC_FRAME
        audio = _length_prefixed([silent_flac_frame(number) for number in range(samples // FLAC_FRAME)])
    elif format == "mp3":
        audio = _MP3_FRAME * (samples // _MP3_FRAME_SAMPLES)
    elif format == "aac":
        audio = _AAC_FRAME * (samples // _AAC_FRAME_SAMPLES)
    elif format == "mulaw":  # Mu-law has one byte for each sample, at 8 kHz.
        audio = b"\xff" * (samples // 3)
    else:
        audio = bytes(2 * samples)
    joiner = joiner_for(format, _SAMPLE_RATE)
    return joiner.head(samples) + joiner.body(audio) + joiner.tail()


def _length_prefixed(packets: list[bytes]) -> bytes:
    """Opus or FLAC packets in the form in which a worker stores a sentence, which is what a joiner reads."""
    return b"".join(len(packet).to_bytes(2) + packet for packet in packets)
