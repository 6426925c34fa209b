"""A fifth of a second of silence in each format of speech, from fixed frames, since a gateway has no FFmpeg."""

from speechfleet.contract.speech import FLAC_FRAME, OPUS_FRAME, SpeechFormat
from speechfleet.store.files.joining import OPUS_SILENCE, joiner_for, silent_flac_frame

RATE = 24_000
_SAMPLES = RATE // 5
#: MPEG-2 layer III at 24 kHz and 64 kbit/s, in mono: 576 samples, and no coefficients.
_MP3 = bytes.fromhex("fff384c0").ljust(192, b"\0")
#: An ADTS header for AAC-LC at 24 kHz in mono, and 1,024 samples with no bands.
_AAC = bytes.fromhex("fff15840017ffc") + bytes.fromhex("01402007")


def silence(format: SpeechFormat) -> bytes:
    samples = _SAMPLES
    if format == "opus":
        sound = _sentence([OPUS_SILENCE] * (2 * samples // OPUS_FRAME))
    elif format == "flac":
        samples -= samples % FLAC_FRAME
        sound = _sentence([silent_flac_frame(number) for number in range(samples // FLAC_FRAME)])
    else:
        own = {
            "mp3": _MP3 * (samples // 576),
            "aac": _AAC * (samples // 1024),
            "mulaw": b"\xff" * (samples // 3),
        }
        sound = own.get(format, bytes(2 * samples))
    joiner = joiner_for(format, RATE)
    return joiner.head(samples) + joiner.body(sound) + joiner.tail()


def _sentence(packets: list[bytes]) -> bytes:
    return b"".join(len(each).to_bytes(2) + each for each in packets)
