"""Opening a file with FFmpeg. The format is detected from the content, and FFmpeg may open no other file or URL."""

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

# The demuxers that FFmpeg may use. Playlists, concat files and manifests are left out, since they name other files.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,ircam,loas,matroska,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,nut,ogg,oma,rm,shn,sox,truehd,tta,voc,w64,wav,wtv,wv"
)
#: FFmpeg's names for raw telephony formats, by file extension. These files have no header to detect the format from.
_HEADERLESS = {".ulaw": "mulaw", ".mulaw": "mulaw", ".ul": "mulaw", ".pcmu": "mulaw"}
_HEADERLESS |= {".alaw": "alaw", ".al": "alaw", ".pcma": "alaw"}
#: Matches the start of a known container, a web page or a JSON document. Such a file is not read as raw telephony
#: audio, even if its extension is in `_HEADERLESS`.
_HEADER = re.compile(
    rb"RIFF|RF64|FORM|\.snd|fLaC|OggS|ID3[\2-\4]|#!AMR|\x1aE\xdf\xa3|....ftyp|.{4,40}(Xing|Info)\0"
    rb'|\s*(<(?i:!doctype|html|\?xml)|\{\s*"\w+"\s*:)',
    re.DOTALL,
)
_ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_OGG_START = b"OggS\0\2"
_SCAN_BYTES = 2**20
#: A byte offset past an ordinary WAV file's header. The samples there show whether the file opens with silence.
_PCM_PROBE_OFFSET = 1024
#: Matches a WAV file whose format tag is PCM, float, A-law, mu-law or extensible.
_PCM_WAV = re.compile(rb"RIFF....WAVEfmt ....([\x01\x03\x06\x07]\x00|\xfe\xff)", re.DOTALL)
#: FFmpeg's own packets are under a tenth of a second, and handling so many takes most of the time to read PCM. A
#: compressed WAV keeps them, since a packet that can't be decoded is lost whole.
_PCM_PACKET_BYTES = 2**14


class _File:
    """The file object that FFmpeg reads.

    It starts at byte `start`, and has no name, so that a wrong extension can't mislead format detection.
    """

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file = file
        self.start = start
        self.size = file.seek(0, io.SEEK_END) - start
        self._position = 0
        self._error: BaseException | None = None
        #: Byte offsets that FFmpeg reads as 0xFF, to turn a wrong data size in a WAV's header into "unknown". FFmpeg
        #: would otherwise stop at that size, after searching all the audio beyond it for tags.
        self.masked = range(0)

    def peek(self, count: int, offset: int) -> bytes:
        """Read at an offset without moving FFmpeg's position."""
        if offset >= self.size:
            return b""
        self._file.seek(self.start + offset)
        return self._file.read(count)

    def read(self, count: int) -> bytes:
        try:
            data = b"" if self._error else self.peek(count, self._position)
        except BaseException as error:
            data = b""
            self._error = error
        for offset in self.masked:
            index = offset - self._position
            if 0 <= index < len(data):
                data = data[:index] + b"\xff" + data[index + 1 :]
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
        """Raise any error that `read` hid from FFmpeg, which would have mistaken it for damage or the file's end."""
        if error := self._error:
            raise error


@dataclass(frozen=True)
class Media:
    """An open file and the audio stream that was chosen from it."""

    file: _File
    container: InputContainer
    stream: av.AudioStream
    #: The name of FFmpeg's demuxer, such as `mov` for "mov,mp4,m4a".
    format: str
    #: The duration according to the header, which may be an estimate.
    seconds: float | None
    #: The duration, if the header records it exactly. Decoding less than this means that audio is missing.
    promised_seconds: float | None

    @property
    def codec(self) -> str:
        return self.stream.codec_context.codec.canonical_name

    @property
    def is_mp3(self) -> bool:
        return self.format == self.codec == "mp3"

    @property
    def has_video(self) -> bool:
        cover = av.stream.Disposition.attached_pic
        return any(not stream.disposition & cover for stream in self.container.streams.video)

    def next_recording(self, after: int) -> int | None:
        """The byte offset of the next recording in a concatenated Ogg or WAV file, which FFmpeg would not read."""
        if self.format == "wav":
            found = re.search(rb"RIFF....WAVEfmt ", self.file.peek(_SCAN_BYTES, after), re.DOTALL)
            return self.file.start + after + found.start() if found else None
        if self.format != "ogg":
            return None
        while len(data := self.file.peek(_SCAN_BYTES, after)) >= len(_OGG_START):
            index = data.find(_OGG_START)
            if index >= 0:
                return self.file.start + after + index
            after += len(data) - len(_OGG_START) + 1
        return None


def bad_audio(name: str, reason: str) -> FleetError:
    return FleetError("bad_audio", f"{name} {reason}")


@contextmanager
def open_media(source: Source, start: int = 0) -> Iterator[Media]:
    """Open the source at byte `start`, which is above zero for a later recording in a concatenated file."""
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
        if is_wav and any(file.peek(64, _PCM_PROBE_OFFSET)):
            # FFmpeg probes 32 packets of a WAV in case its PCM is really DTS or MP3, which takes longer than reading a
            # short clip. One packet is enough to tell, unless the file opens with silence.
            options["max_probe_packets"] = "1"
        if _PCM_WAV.match(head):
            options["max_size"] = str(_PCM_PACKET_BYTES)
        first_frame = file.peek(48, id3_size(head))
        # An MP3's duration is only an estimate, unless it opens with a Xing or Info frame that counts its frames.
        has_frame_count = re.search(b"Xing|Info", first_frame) is not None
        if not headerless and _ADTS.match(first_frame):
            # Turn off FFmpeg's AAC parser, which hides the packets' byte offsets. In raw AAC, a jump in those offsets
            # is the only sign of damage.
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
            promised = seconds if name in ("flac", "mov") or (name == "mp3" and has_frame_count) else None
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
        raise FleetError("invalid_request", f"{name} has no audio track {track}, only {len(tracks)}.")
    candidates = tracks[track - 1 : track] if track else tracks
    streams = [stream for stream in candidates if stream.codec_context is not None]
    if not streams:
        what = "audio in a codec that can't be read" if container.streams.audio else "no audio track"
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
