"""Opening a file as audio: by its content, and without letting it open anything else."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO

import av
from av.container import InputContainer

from speechfleet.contract.errors import FleetError
from speechfleet.worker.audio.decoding.headers import id3_size, read_wav_header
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
_PAST_WAV_HEADER = 1024


class _File:
    """The file as FFmpeg sees it: from byte `start` on, and without its name, so a wrong extension does no harm."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file, self.start = file, start
        self.size = file.seek(0, io.SEEK_END) - start
        self._position = 0
        self._error: BaseException | None = None
        #: These bytes read as "size unknown". Given a WAV's stale size, FFmpeg would stop there, after searching all
        #: the sound beyond it for tags.
        self.masked = range(0)

    def peek(self, count: int, offset: int) -> bytes:
        """Read at an offset, and leave FFmpeg's position alone."""
        if offset >= self.size:
            return b""
        self._file.seek(self.start + offset)
        return self._file.read(count)

    def read(self, count: int) -> bytes:
        try:
            data = b"" if self._error else self.peek(count, self._position)
        except BaseException as error:
            data, self._error = b"", error
        for at in (each - self._position for each in self.masked if 0 <= each - self._position < len(data)):
            data = data[:at] + b"\xff" + data[at + 1 :]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._position, self.size)[whence]
        if offset < 0:
            return -1  # FFmpeg tries offsets before the start of a short file, and copes with a refusal.
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def check(self) -> None:
        """Raise any error from `read`, which FFmpeg would take for damage or for the file's end."""
        if error := self._error:
            raise error


@dataclass(frozen=True)
class Media:
    file: _File
    container: InputContainer
    stream: av.AudioStream
    #: The first of the names of FFmpeg's demuxer.
    format: str
    #: The header's length, which may be a guess.
    seconds: float | None
    #: The length, where the header records it exactly: less sound than this means that some is missing.
    promised_seconds: float | None

    @property
    def codec(self) -> str:
        return self.stream.codec_context.codec.canonical_name

    @property
    def is_mp3(self) -> bool:
        return self.format == self.codec == "mp3"

    @property
    def has_picture(self) -> bool:
        cover = av.stream.Disposition.attached_pic
        return any(not stream.disposition & cover for stream in self.container.streams.video)

    def next_recording(self, after: int) -> int | None:
        """Where another recording begins in an Ogg or WAV file, which FFmpeg would stop short of."""
        if self.format == "wav":
            found = re.search(rb"RIFF....WAVEfmt ", self.file.peek(_SCAN_BYTES, after), re.DOTALL)
            return found and self.file.start + after + found.start()
        while self.format == "ogg" and len(data := self.file.peek(_SCAN_BYTES, after)) >= len(_OGG_START):
            if (place := data.find(_OGG_START)) >= 0:
                return self.file.start + after + place
            after += len(data) - len(_OGG_START) + 1
        return None


def bad_audio(name: str, reason: str) -> FleetError:
    return FleetError("bad_audio", f"{name} {reason}")


@contextmanager
def open_media(source: Source, start: int = 0) -> Iterator[Media]:
    """`start` is the first byte of a recording that was joined on to another."""
    with source.open() as whole:
        file = _File(whole, start)
        head = file.peek(64, 0)
        if not head:
            raise bad_audio(source.name, "is empty. Check that it was saved or copied whole.")
        # PyAV reads through the file object, so FFmpeg needs no protocol of its own.
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        headerless = None if _HEADER.match(head) else _HEADERLESS.get(PurePath(source.name).suffix.lower())
        if headerless:
            options |= {"format_whitelist": headerless, "sample_rate": "8000"}
        is_wav = head.startswith(b"RIFF")
        stale_size_at, wav_seconds = read_wav_header(file.peek, file.size) if is_wav else (None, None)
        if stale_size_at:
            file.masked = range(stale_size_at, stale_size_at + 4)
        if stale_size_at or (head.startswith(b"RF64") and not any(head[28:36])):
            options["ignore_length"] = "1"
        if is_wav and any(file.peek(64, _PAST_WAV_HEADER)):
            # FFmpeg searches 32 packets of PCM for disguised DTS or MP3, which takes longer than to read a clip.
            # One is enough, unless the file opens with silence.
            options["max_probe_packets"] = "1"
        first_frame = file.peek(48, id3_size(head))
        # An MP3's length is a guess, unless it opens with its encoder's count of frames.
        counted = re.search(b"Xing|Info", first_frame) is not None
        if not headerless and _ADTS.match(first_frame):
            # The parser would hide the packets' true places in the file, which are the only sign of damage.
            options["fflags"] = "+noparse"
        try:
            container = av.open(
                file, "r", format=headerless, container_options=options, metadata_errors="replace"
            )
        except (av.FFmpegError, ValueError) as error:
            file.check()
            raise bad_audio(source.name, _diagnose(head)) from error
        with container:
            file.check()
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
            yield Media(file, container, stream, name, seconds, promised)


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
