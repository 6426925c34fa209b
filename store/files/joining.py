"""Joining separately encoded sentences into one audio file or stream.

The container framing is our own code. Packets are encoded in any order on several workers, so their positions are known
only here, and a producer has no FFmpeg.
"""

import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache

from speechfleet.contract.speech import FLAC_FRAME, OPUS_FRAME, SpeechFormat

OPUS_SILENCE = b"\xf8\xff\xfe"


class Joiner:
    """For the formats whose bytes need only follow each other."""

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate

    def head(self, samples: int | None = None) -> bytes:
        """The file's header. Its size is the same whether or not the number of samples is known."""
        return b""

    def body(self, sentence: bytes) -> bytes:
        return sentence

    def tail(self) -> bytes:
        return b""


def joiner_for(format: SpeechFormat, sample_rate: int) -> Joiner:
    return {"wav": _Wav, "opus": _Ogg, "flac": _Flac}.get(format, Joiner)(sample_rate)


class _Wav(Joiner):
    def head(self, samples: int | None = None) -> bytes:
        # Readers take the largest size to mean "up to the file's end".
        sizes = [min(2**32 - 1, 2**32 if samples is None else 2 * samples + beside) for beside in (36, 0)]
        form = struct.pack("<IHHIIHH", 16, 1, 1, self._rate, 2 * self._rate, 2, 16)
        return struct.pack("<4sI8s20s4sI", b"RIFF", sizes[0], b"WAVEfmt ", form, b"data", sizes[1])


class _Ogg(Joiner):
    """RFC 3533 and RFC 7845."""

    _FIRST, _LAST = 2, 4
    #: The samples by which libopus lags.
    _DELAY = 312
    #: No packet takes more than 6 of a page's 255 segments.
    _PAGE_PACKETS = 40
    _MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
    _pages = _samples = 0

    def head(self, samples: int | None = None) -> bytes:
        identity = struct.pack("<8sBBHIhB", b"OpusHead", 1, 1, self._DELAY, self._rate, 0, 0)
        return self._page([identity], self._FIRST) + self._page([b"OpusTags" + bytes(8)])

    def body(self, sentence: bytes) -> bytes:
        packets, step = list(_packets(sentence)), self._PAGE_PACKETS
        return b"".join(self._sound(packets[at : at + step]) for at in range(0, len(packets), step))

    def tail(self) -> bytes:
        return self._sound([OPUS_SILENCE], self._LAST)

    def _sound(self, packets: list[bytes], flags: int = 0) -> bytes:
        self._samples += OPUS_FRAME * len(packets)
        return self._page(packets, flags)

    def _page(self, packets: list[bytes], flags: int = 0) -> bytes:
        lacing = b"".join(b"\xff" * (len(each) // 255) + bytes([len(each) % 255]) for each in packets)
        start = struct.pack("<4sBBqII", b"OggS", 0, flags, self._samples, 1, self._pages)
        rest = b"".join([bytes([len(lacing)]), lacing, *packets])
        self._pages += 1
        # Ogg's CRC is zlib's with the bits reversed, and without the initial and final inversion.
        mirrored = zlib.crc32((start + bytes(4) + rest).translate(self._MIRRORED), 2**32 - 1) ^ (2**32 - 1)
        return start + mirrored.to_bytes(4, "big").translate(self._MIRRORED) + rest


class _Flac(Joiner):
    """RFC 9639. Each sentence numbers its frames from zero, so they are renumbered here."""

    _CRC8, _CRC16 = 0x107, 0x18005
    _frames = 0

    def head(self, samples: int | None = None) -> bytes:
        shape = self._rate << 44 | 15 << 36 | (samples or 0)
        return struct.pack(">4sIHH6xQ16x", b"fLaC", 0x80_000022, FLAC_FRAME, FLAC_FRAME, shape)

    def body(self, sentence: bytes) -> bytes:
        return b"".join(self._renumber(frame, old) for old, frame in enumerate(_packets(sentence)))

    def _renumber(self, frame: bytes, old: int) -> bytes:
        after = 4 + len(self._coded(old))
        # An unusual sample rate is spelt out after the number.
        end = after + {12: 1, 13: 2, 14: 2}.get(frame[2] & 15, 0)
        header = frame[:4] + self._coded(self._frames) + frame[after:end]
        header += bytes([_remainder(int.from_bytes(header) << 8, self._CRC8)])
        self._frames += 1
        # A CRC is linear, so the new one follows from the old one and the header's change.
        sound = frame[end + 1 : -2]
        change = _remainder(int.from_bytes(header) ^ int.from_bytes(frame[: end + 1]), self._CRC16)
        check = _product(change, _shift(8 * len(sound) + 16, self._CRC16), self._CRC16)
        return header + sound + (check ^ int.from_bytes(frame[-2:])).to_bytes(2)

    @staticmethod
    def _coded(number: int) -> bytes:
        """FLAC's frame number: UTF-8's encoding, extended to 36 bits."""
        more = 0 if number < 128 else (number.bit_length() - 2) // 5
        lead = 0xFF80 >> more & 0xFF if more else 0
        return bytes([lead | number >> 6 * more, *(0x80 | number >> 6 * at & 63 for at in range(more)[::-1])])


def silent_flac_frame(number: int) -> bytes:
    """A silent frame at 24 kHz, with one constant subframe."""
    frame = bytes([0xFF, 0xF8, 0x37, 0x08, number])
    frame += bytes([_remainder(int.from_bytes(frame) << 8, _Flac._CRC8), 0, 0, 0])
    return frame + _remainder(int.from_bytes(frame) << 16, _Flac._CRC16).to_bytes(2)


def _packets(sentence: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(sentence):
        end = at + 2 + int.from_bytes(sentence[at : at + 2])
        yield sentence[at + 2 : end]
        at = end


def _remainder(bits: int, polynomial: int) -> int:
    while (excess := bits.bit_length() - polynomial.bit_length()) >= 0:
        bits ^= polynomial << excess
    return bits


def _product(left: int, right: int, polynomial: int) -> int:
    bits = 0
    for at in range(right.bit_length()):
        bits ^= left << at if right >> at & 1 else 0
    return _remainder(bits, polynomial)


@lru_cache(maxsize=8192)
def _shift(count: int, polynomial: int) -> int:
    """x to the power `count`, modulo the polynomial."""
    half = _shift(count // 2, polynomial) if count > 1 else 1
    return _remainder(_product(half, half, polynomial) << count % 2, polynomial)
