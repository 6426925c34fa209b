"""Opening a file as audio: by its content, and without letting it open anything else."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO, Self, cast

import av
from av.container import InputContainer

from speechfleet.contract.errors import FleetError
from speechfleet.worker.audio.headers import after_tags, read_wav_header
from speechfleet.worker.audio.source import Source

# Formats that hold their own sound. Playlists, concat files and manifests name other files, so are left out.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,ircam,loas,matroska,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,nut,ogg,oma,rm,shn,sox,truehd,tta,voc,w64,wav,wtv,wv"
)
_HEADERLESS = {".ulaw": "mulaw", ".mulaw": "mulaw", ".ul": "mulaw", ".pcmu": "mulaw"}
_HEADERLESS |= {".alaw": "alaw", ".al": "alaw", ".pcma": "alaw"}
_HEADER = re.compile(
    rb"RIFF|RF64|FORM|\.snd|fLaC|OggS|ID3[\2-\4]|#!AMR|\x1aE\xdf\xa3|....ftyp|.{4,40}(Xing|Info)\0"
    rb'|\s*(<(?i:!doctype|html|\?xml)|\{\s*"\w+"\s*:)',
    re.DOTALL,
)
_ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_OGG_START = b"OggS\0\2"
_SCAN_BYTES = 2**20


@dataclass(frozen=True)
class Media:
    container: InputContainer
    stream: av.AudioStream
    #: The header's length, which may be a guess.
    seconds: float | None
    #: The length, where the header records it exactly: less sound than this means that some is missing.
    promised_seconds: float | None
    #: Reads a count of bytes at an offset, and leaves FFmpeg's place in the file alone.
    peek: Callable[[int, int], bytes]


class _Nameless:
    """A file without its name, so that FFmpeg judges by content and a wrong extension does no harm.

    The four bytes at `unknown_size_at` read as "size unknown". Given a WAV's stale size, FFmpeg would stop there,
    after searching all the sound beyond it for tags.
    """

    def __init__(self, file: IO[bytes], unknown_size_at: int | None) -> None:
        self._file = file
        self._masked = range(unknown_size_at, unknown_size_at + 4) if unknown_size_at else range(0)
        self.tell: Callable[[], int] = file.tell
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        """Raise any read error. FFmpeg would take it for damage or for the file's end, and the rest would be lost."""
        if self._fault and raised is not GeneratorExit:
            raise self._fault

    def read(self, size: int) -> bytes:
        start = self.tell()
        try:
            data = b"" if self._fault else self._file.read(size)
        except Exception as error:
            data, self._fault = b"", error
        for at in (position - start for position in self._masked if 0 <= position - start < len(data)):
            data = data[:at] + b"\xff" + data[at + 1 :]
        return data

    def peek(self, count: int, offset: int) -> bytes:
        place = self.tell()
        self.seek(offset)
        data = self.read(count)
        self.seek(place)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1  # FFmpeg tries offsets before the start of a short file, and copes with a refusal.


class _Tail(io.RawIOBase):
    """A file from some byte on."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file, self._start = file, start

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return (
            self._file.seek(offset + self._start if whence == io.SEEK_SET else offset, whence) - self._start
        )


def bad_audio(name: str, reason: str) -> FleetError:
    return FleetError("bad_audio", f"{name} {reason}")


@contextmanager
def open_media(source: Source, start: int = 0) -> Iterator[Media]:
    """`start` is the first byte of a recording that was joined on to another."""
    with source.open() as whole, ExitStack() as stack:
        file = cast(IO[bytes], _Tail(whole, start)) if start else whole
        file.seek(0)
        head = file.read(64)
        if not head:
            raise bad_audio(source.name, "is empty. Check that it was saved or copied whole.")
        # PyAV reads through the file object, so FFmpeg needs no protocol of its own.
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        headerless = None if _HEADER.match(head) else _HEADERLESS.get(PurePath(source.name).suffix.lower())
        if headerless:
            options |= {"format_whitelist": headerless, "sample_rate": "8000"}
        stale_size_at, wav_seconds = read_wav_header(file) if head.startswith(b"RIFF") else (None, None)
        if stale_size_at or (head.startswith(b"RF64") and not any(head[28:36])):
            options["ignore_length"] = "1"
        first_frame = after_tags(file, head)
        # An MP3's length is a guess, unless it opens with its encoder's count of frames.
        counted = re.search(b"Xing|Info", first_frame) is not None
        if not headerless and _ADTS.match(first_frame):
            # The parser would hide the packets' true places in the file, which are the only sign of damage.
            options["fflags"] = "+noparse"
        file.seek(0)
        nameless = stack.enter_context(_Nameless(file, stale_size_at))
        try:
            container = av.open(
                nameless, "r", format=headerless, container_options=options, metadata_errors="replace"
            )
        except (av.FFmpegError, ValueError) as error:
            raise bad_audio(source.name, _diagnose(head)) from error
        with container:
            stream = _choose_stream(container, source.name, source.track)
            seconds = _header_seconds(container, stream)
            name = container.format.name.partition(",")[0]
            promised = seconds if name in ("flac", "mov") or (name == "mp3" and counted) else None
            if stale_size_at:
                seconds = wav_seconds
            elif name == "wav":
                promised = wav_seconds
            elif name == "matroska" and seconds and len(container.streams) == 1:
                promised = seconds - (container.start_time or 0) / av.time_base
            yield Media(container, stream, seconds, promised, nameless.peek)


def next_recording(source: Source, format: str, after: int) -> int | None:
    """Where another recording begins in an Ogg or WAV file, which FFmpeg would stop short of."""
    if format not in ("ogg", "wav"):
        return None
    with source.open() as file:
        file.seek(after)
        if format == "wav":
            found = re.search(rb"RIFF....WAVEfmt ", file.read(_SCAN_BYTES), re.DOTALL)
            return found and after + found.start()
        while len(data := file.read(_SCAN_BYTES)) >= len(_OGG_START):
            if (place := data.find(_OGG_START)) >= 0:
                return after + place
            after = file.seek(after + len(data) - len(_OGG_START) + 1)
    return None


def _choose_stream(container: InputContainer, name: str, track: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if track and 0 < len(tracks) < track:
        raise FleetError("invalid_request", f"{name} has no sound track {track}, only {len(tracks)}.")
    streams = [
        each for each in (tracks[track - 1 : track] if track else tracks) if each.codec_context is not None
    ]
    if not streams:
        what = "sound in a codec that can't be read" if container.streams.audio else "no sound track"
        raise bad_audio(name, f"has {what}.")
    default = av.stream.Disposition.default
    return next((stream for stream in streams if stream.disposition & default), streams[0])


def _header_seconds(container: InputContainer, stream: av.AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def _diagnose(head: bytes) -> str:
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page or XML, not audio. If it was downloaded, the link may have led to a page."
    if head.startswith((b"#EXTM3U", b"ffconcat", b"[playlist]")):
        return "is a playlist, not audio. Send the files that it lists."
    return "is not audio or video in a known format, or its header is damaged."
