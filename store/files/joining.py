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
    """Joins sentences by concatenation, which suits PCM, MP3 and AAC. Subclasses add a container's framing."""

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


def wav_header(
    rate: int, data_bytes: int | None, *, channels: int = 1, sample_bytes: int = 2, format_tag: int = 1
) -> bytes:
    """By default the samples are 16-bit mono PCM. `data_bytes` is None if their size is not known yet."""
    # WAV readers take the largest size to mean that the data runs to the end of the file.
    max_size = 2**32 - 1
    data_size = max_size if data_bytes is None else min(max_size, data_bytes)
    riff_size = min(max_size, data_size + 36)
    frame_bytes = channels * sample_bytes
    fmt = struct.pack(
        "<IHHIIHH", 16, format_tag, channels, rate, rate * frame_bytes, frame_bytes, 8 * sample_bytes
    )
    return struct.pack("<4sI8s20s4sI", b"RIFF", riff_size, b"WAVEfmt ", fmt, b"data", data_size)


class _Wav(Joiner):
    def head(self, samples: int | None = None) -> bytes:
        return wav_header(self._rate, None if samples is None else 2 * samples)


class _Ogg(Joiner):
    """Opus in an Ogg container, by RFC 3533 and RFC 7845."""

    _FIRST_PAGE_FLAG, _LAST_PAGE_FLAG = 2, 4
    #: The encoder delay of libopus, which a decoder skips.
    _PRE_SKIP_SAMPLES = 312
    #: An Ogg page holds up to 255 segments, and one of our Opus packets takes at most 6, so this many always fit.
    _MAX_PAGE_PACKETS = 40
    _BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
    _pages = _samples = 0

    def head(self, samples: int | None = None) -> bytes:
        identity = struct.pack("<8sBBHIhB", b"OpusHead", 1, 1, self._PRE_SKIP_SAMPLES, self._rate, 0, 0)
        return self._page([identity], self._FIRST_PAGE_FLAG) + self._page([b"OpusTags" + bytes(8)])

    def body(self, sentence: bytes) -> bytes:
        packets = list(_packets(sentence))
        size = self._MAX_PAGE_PACKETS
        return b"".join(self._audio_page(packets[at : at + size]) for at in range(0, len(packets), size))

    def tail(self) -> bytes:
        return self._audio_page([OPUS_SILENCE], self._LAST_PAGE_FLAG)

    def _audio_page(self, packets: list[bytes], flags: int = 0) -> bytes:
        self._samples += OPUS_FRAME * len(packets)
        return self._page(packets, flags)

    def _page(self, packets: list[bytes], flags: int = 0) -> bytes:
        lacing = b"".join(b"\xff" * (len(each) // 255) + bytes([len(each) % 255]) for each in packets)
        start = struct.pack("<4sBBqII", b"OggS", 0, flags, self._samples, 1, self._pages)
        rest = b"".join([bytes([len(lacing)]), lacing, *packets])
        self._pages += 1
        # Ogg's CRC is zlib's with the bits reversed, and without the initial and final inversion.
        crc = zlib.crc32((start + bytes(4) + rest).translate(self._BITS_REVERSED), 2**32 - 1) ^ (2**32 - 1)
        return start + crc.to_bytes(4, "big").translate(self._BITS_REVERSED) + rest


class _Flac(Joiner):
    """FLAC, by RFC 9639. Each sentence numbers its frames from zero, so they are renumbered here."""

    #: The polynomials of the frame header's CRC and of the whole frame's.
    _CRC8, _CRC16 = 0x107, 0x18005
    _frames = 0

    def head(self, samples: int | None = None) -> bytes:
        # STREAMINFO's sample rate, one channel, 16 bits and number of samples.
        stream_info = self._rate << 44 | 15 << 36 | (samples or 0)
        return struct.pack(">4sIHH6xQ16x", b"fLaC", 0x80_000022, FLAC_FRAME, FLAC_FRAME, stream_info)

    def body(self, sentence: bytes) -> bytes:
        return b"".join(self._renumber(frame, old) for old, frame in enumerate(_packets(sentence)))

    def _renumber(self, frame: bytes, old: int) -> bytes:
        after = 4 + len(self._coded_number(old))
        # Sample rate codes 12 to 14 mean that the rate follows the frame number, in one or two more header bytes.
        end = after + {12: 1, 13: 2, 14: 2}.get(frame[2] & 15, 0)
        header = frame[:4] + self._coded_number(self._frames) + frame[after:end]
        header += bytes([_remainder(int.from_bytes(header) << 8, self._CRC8)])
        self._frames += 1
        # A CRC is linear, so the frame's new CRC is derived from the old one and the header's change, without a slow
        # pass over the audio.
        subframes = frame[end + 1 : -2]
        change = _remainder(int.from_bytes(header) ^ int.from_bytes(frame[: end + 1]), self._CRC16)
        check = _product(change, _shift(8 * len(subframes) + 16, self._CRC16), self._CRC16)
        return header + subframes + (check ^ int.from_bytes(frame[-2:])).to_bytes(2)

    @staticmethod
    def _coded_number(number: int) -> bytes:
        """FLAC's frame number: UTF-8's encoding, extended to 36 bits."""
        extra_bytes = 0 if number < 128 else (number.bit_length() - 2) // 5
        lead = 0xFF80 >> extra_bytes & 0xFF if extra_bytes else 0
        rest = [0x80 | number >> 6 * at & 63 for at in reversed(range(extra_bytes))]
        return bytes([lead | number >> 6 * extra_bytes, *rest])


def silent_flac_frame(number: int) -> bytes:
    """A silent frame at 24 kHz, with one constant subframe."""
    frame = bytes([0xFF, 0xF8, 0x37, 0x08, number])
    frame += bytes([_remainder(int.from_bytes(frame) << 8, _Flac._CRC8), 0, 0, 0])
    return frame + _remainder(int.from_bytes(frame) << 16, _Flac._CRC16).to_bytes(2)


def _packets(sentence: bytes) -> Iterator[bytes]:
    """Split an encoded sentence, in which each packet follows its length in two bytes."""
    at = 0
    while at < len(sentence):
        end = at + 2 + int.from_bytes(sentence[at : at + 2])
        yield sentence[at + 2 : end]
        at = end


def _remainder(bits: int, polynomial: int) -> int:
    """The remainder of a polynomial division over GF(2)."""
    while (excess := bits.bit_length() - polynomial.bit_length()) >= 0:
        bits ^= polynomial << excess
    return bits


def _product(left: int, right: int, polynomial: int) -> int:
    """The product of two polynomials over GF(2), modulo a third."""
    bits = 0
    for at in range(right.bit_length()):
        bits ^= left << at if right >> at & 1 else 0
    return _remainder(bits, polynomial)


@lru_cache(maxsize=8192)
def _shift(count: int, polynomial: int) -> int:
    """x to the power `count`, modulo the polynomial."""
    half = _shift(count // 2, polynomial) if count > 1 else 1
    return _remainder(_product(half, half, polynomial) << count % 2, polynomial)
