"""Samples with no container, as telephony platforms and Bazarr send them, and the WAV header that describes them."""

import re
import struct
from dataclasses import dataclass
from typing import Literal

from speechfleet.contract.limits import MAX_CHANNELS
from speechfleet.gateway.errors import invalid_request
from speechfleet.store.files.joining import wav_header

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8_000, 96_000

#: `linear16` is 16-bit integers and `linear32` is 32-bit floats, both little-endian. The other two are G.711.
Encoding = Literal["linear16", "linear32", "alaw", "mulaw"]
#: Each encoding's format tag in a WAV header, and the bytes of one sample.
WAV_FORMATS: dict[Encoding, tuple[int, int]] = {
    "linear16": (1, 2),
    "linear32": (3, 4),
    "alaw": (6, 1),
    "mulaw": (7, 1),
}
#: With this format tag, the real one is further on in the header.
_EXTENSIBLE_TAG = 0xFFFE
#: The starts of WAV, FLAC, Ogg, WebM, MP4 and tagged MP3, each long enough that samples don't match by chance.
_CONTAINER = re.compile(
    rb"(RIFF|RF64)....WAVE|fLaC[\0\x80]\0|OggS\0\x02|\x1aE\xdf\xa3.{1,8}B|\0\0..ftyp|ID3[\x02-\x04]\0",
    re.DOTALL,
)
#: This many of a file's first bytes show whether it has a container.
SIGNATURE_BYTES = 16


@dataclass(frozen=True)
class RawFormat:
    """The channels' samples are interleaved."""

    encoding: Encoding
    sample_rate: int
    channels: int = 1

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel."""
        _, sample_bytes = WAV_FORMATS[self.encoding]
        return self.channels * sample_bytes

    def wav_header(self) -> bytes:
        """The header that makes any number of such samples a WAV file."""
        tag, sample_bytes = WAV_FORMATS[self.encoding]
        return wav_header(
            self.sample_rate, None, channels=self.channels, sample_bytes=sample_bytes, format_tag=tag
        )


def has_container(start: bytes | bytearray) -> bool:
    """Callers often say that audio is raw, and then send a file."""
    return bool(_CONTAINER.match(start))


def split_wav(start: bytes) -> tuple[RawFormat, bytes] | None:
    """The format of a WAV file that begins with these bytes, and its first samples. None if its header is not whole."""
    format_chunk = b""
    position = len(b"RIFFsizeWAVE")
    while position + 8 <= len(start):
        name, size = struct.unpack_from("<4sI", start, position)
        position += 8
        if name == b"data":
            return _read_format(format_chunk), start[position:]
        if name == b"fmt ":
            format_chunk = start[position : position + size]
        position += size + size % 2
    return None


def _read_format(chunk: bytes) -> RawFormat:
    tag, channels, rate, bits, real_tag = struct.unpack_from("<HHI6xH8xH", chunk.ljust(26, b"\0"))
    if tag == _EXTENSIBLE_TAG:
        tag = real_tag
    is_within_limits = MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE and 1 <= channels <= MAX_CHANNELS
    for encoding, known in WAV_FORMATS.items():
        if known == (tag, bits // 8) and is_within_limits:
            return RawFormat(encoding, rate, channels)
    raise invalid_request(
        f"A live WAV must be 16-bit, 32-bit float or G.711, with up to {MAX_CHANNELS} channels, "
        f"at {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz."
    )
