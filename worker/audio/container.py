"""Opening a file as audio: by its content, and without letting it open anything else."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO

import av
from av.container import InputContainer

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_AUDIO_SECONDS, check_audio_seconds
from speechfleet.worker.source import Source

# Formats that hold their own sound. Playlists, concat files and manifests name other files, so are left out.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,ircam,loas,matroska,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,nut,ogg,oma,rm,shn,sox,truehd,tta,voc,w64,wav,wtv,wv"
)
_HEADERLESS = {".ulaw": "mulaw", ".mulaw": "mulaw", ".ul": "mulaw", ".pcmu": "mulaw"}
_HEADERLESS |= {".alaw": "alaw", ".al": "alaw", ".pcma": "alaw"}
_HEADER = re.compile(
    rb"RIFF|RF64|FORM|\.snd|fLaC|OggS|ID3[\2-\4]|#!AMR|\x1aE\xdf\xa3|....ftyp|\s*<(?i:!doctype|html|\?xml)",
    re.DOTALL,
)
_ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
# A recorder that can't go back to its header writes a size near 2 or 4 GiB, or none.
_PLACEHOLDER_SIZE = 0x7F00_0000


@dataclass(frozen=True)
class Media:
    container: InputContainer
    stream: av.AudioStream
    #: The header's length, which may be a guess.
    seconds: float | None
    #: The length, where the header records it exactly: less sound than this means that some is missing.
    promised_seconds: float | None


class _Nameless:
    """A file without its name, so that FFmpeg judges by content and a wrong extension does no harm.

    The four bytes at `unknown_size_at` read as "size unknown". Given a WAV's stale size, FFmpeg would stop there,
    after searching all the sound beyond it for tags.
    """

    def __init__(self, file: IO[bytes], unknown_size_at: int | None) -> None:
        self._file = file
        self._masked = range(unknown_size_at, unknown_size_at + 4) if unknown_size_at else range(0)
        self.tell: Callable[[], int] = file.tell

    def read(self, size: int) -> bytes:
        start = self.tell()
        data = self._file.read(size)
        for at in (position - start for position in self._masked if 0 <= position - start < len(data)):
            data = data[:at] + b"\xff" + data[at + 1 :]
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1  # FFmpeg tries offsets before the start of a short file, and copes with a refusal.


def bad_audio(name: str, reason: str) -> FleetError:
    return FleetError("bad_audio", f"{name} {reason}")


@contextmanager
def open_media(source: Source) -> Iterator[Media]:
    with source.open() as file:
        file.seek(0)
        head = file.read(64)
        if not head:
            raise bad_audio(source.name, "is empty. Check that it was saved or copied whole.")
        # PyAV reads through the file object, so FFmpeg needs no protocol of its own.
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        headerless = None if _HEADER.match(head) else _HEADERLESS.get(PurePath(source.name).suffix.lower())
        if headerless:
            options |= {"format_whitelist": headerless, "sample_rate": "8000"}
        stale_size_at, wav_seconds = _read_wav_header(file) if head.startswith(b"RIFF") else (None, None)
        if stale_size_at:
            options["ignore_length"] = "1"
        first_frame = _after_tags(file, head)
        # An MP3's length is a guess, unless it opens with its encoder's count of frames.
        counted = re.search(b"Xing|Info", first_frame) is not None
        if not headerless and _ADTS.match(first_frame):
            # The parser would hide the packets' true places in the file, which are the only sign of damage.
            options["fflags"] = "+noparse"
        file.seek(0)
        try:
            container = av.open(
                _Nameless(file, stale_size_at),
                "r",
                format=headerless,
                container_options=options,
                metadata_errors="replace",
            )
        except (av.FFmpegError, ValueError) as error:
            raise bad_audio(source.name, _diagnose(head)) from error
        with container:
            stream = _choose_stream(container, source.name)
            seconds = _header_seconds(container, stream)
            name = container.format.name.partition(",")[0]
            promised = seconds if name in ("flac", "mov") or (name == "mp3" and counted) else None
            if stale_size_at:
                seconds = wav_seconds
            elif name == "wav":
                promised = wav_seconds
            elif name == "matroska" and seconds and len(container.streams) == 1:
                promised = seconds - (container.start_time or 0) / av.time_base
            yield Media(container, stream, seconds, promised)


def measure(source: Source) -> float:
    """The recording's rough length, without decoding it. Refuses what isn't audio or is too long."""
    with open_media(source) as media:
        if media.seconds and media.seconds <= MAX_AUDIO_SECONDS:
            return media.seconds
        # The header is silent, or claims too much, which may be a guess from the first frame's bit rate.
        stream = media.stream
        base = float(stream.time_base or 0)
        origin = stream.start_time or 0
        seconds = 0.0
        try:
            if media.seconds and base and media.container.format.name not in ("mp3", "aac"):
                media.container.seek(origin + int((MAX_AUDIO_SECONDS + 1) / base), stream=stream)
            for packet in media.container.demux(stream):
                if packet.pts is not None:
                    seconds = max(seconds, (packet.pts + (packet.duration or 0) - origin) * base)
                    check_audio_seconds(seconds, source.name)
        except av.FFmpegError:
            return seconds  # Damage is reported, with its times, when the recording is decoded.
        return seconds


def _choose_stream(container: InputContainer, name: str) -> av.AudioStream:
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        what = "sound in a codec that can't be read" if container.streams.audio else "no sound track"
        raise bad_audio(name, f"has {what}.")
    default = av.stream.Disposition.default
    return next((stream for stream in streams if stream.disposition & default), streams[0])


def _header_seconds(container: InputContainer, stream: av.AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def _read_wav_header(file: IO[bytes]) -> tuple[int | None, float | None]:
    """Where the size of the sound stands, if it was never set right; and the seconds of sound."""
    end = file.seek(0, io.SEEK_END)
    position, bytes_per_second = 12, 0
    for _ in range(100):
        file.seek(position)
        chunk = file.read(20).ljust(20, b"\0")
        name, size = struct.unpack_from("<4sI", chunk)
        if name == b"fmt ":
            (bytes_per_second,) = struct.unpack_from("<I", chunk, 16)
        position += 8 + size
        if name == b"data":
            start = position - size
            stale = (position > end and size >= _PLACEHOLDER_SIZE) or (
                position + 8 < end and not any(_is_trailer(file, position + pad, end) for pad in (0, 1))
            )
            seconds = (end - start if stale else size) / bytes_per_second if bytes_per_second else None
            return start - 4 if stale else None, seconds
        position += size % 2
    return None, None


def _is_trailer(file: IO[bytes], position: int, end: int) -> bool:
    file.seek(position)
    name, size = struct.unpack("<4sI", file.read(8))
    is_chunk = re.fullmatch(rb"[\w ]{4}", name) is not None and position + size <= end
    return is_chunk or name[:3] in (b"ID3", b"TAG")


def _after_tags(file: IO[bytes], head: bytes) -> bytes:
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    file.seek(10 + tag_size if head.startswith(b"ID3") else 0)
    return file.read(48)


def _diagnose(head: bytes) -> str:
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page or XML, not audio. If it was downloaded, the link may have led to a page."
    if head.startswith((b"#EXTM3U", b"ffconcat", b"[playlist]")):
        return "is a playlist, not audio. Send the files that it lists."
    return "is not audio or video in a known format, or its header is damaged."
