"""Decoding a live stream's binary messages, which have raw samples or the bytes of a WAV file."""

from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.live import pcm
from speechfleet.gateway.raw_audio import SIGNATURE_BYTES, WAV_FORMATS, RawFormat, has_container, split_wav

_MAX_WAV_HEADER_BYTES = 2**16
UNREADABLE_STREAM = (
    "Live audio must be a WAV file, or raw samples with a sample_rate and one of these as encoding: "
    f"{', '.join(WAV_FORMATS)}."
)


class StreamDecoder:
    def __init__(self, declared: RawFormat | None, split_channels: int | None) -> None:
        """With `split_channels`, the stream must have that many channels, and they are kept apart."""
        #: None until the stream's first bytes have shown whether it has a header.
        self.format: RawFormat | None = None
        self.seconds = 0.0
        self._declared = declared
        self._split_channels = split_channels
        #: The start of a header, or of a sample that the next message completes.
        self._remainder = b""

    def decode(self, message: bytes) -> list[bytes]:
        """The PCM of each channel, or of their mix. The list is empty while the format is not known."""
        self._remainder += message
        self.format = self.format or self._find_format()
        if self.format is None:
            return []
        frames = len(self._remainder) // self.format.frame_bytes
        size = frames * self.format.frame_bytes
        audio = pcm.decode(self._remainder[:size], self.format.encoding)
        self._remainder = self._remainder[size:]
        self.seconds += frames / self.format.sample_rate
        if self._split_channels:
            return pcm.split_channels(audio, self.format.channels)
        return [pcm.mix_channels(audio, self.format.channels)]

    def _find_format(self) -> RawFormat | None:
        start = self._remainder
        if len(start) < SIGNATURE_BYTES:
            return None
        if self._declared and not has_container(start):
            return self._declared
        if not start.startswith((b"RIFF", b"RF64")):
            raise invalid_request(UNREADABLE_STREAM)
        if (wav := split_wav(start)) is None:
            if len(start) > _MAX_WAV_HEADER_BYTES:
                raise invalid_request("The WAV file's header is damaged, or is over 64 KiB.")
            return None
        found, self._remainder = wav
        if self._split_channels and found.channels != self._split_channels:
            raise invalid_request(f"With multichannel, this WAV file needs channels={found.channels}.")
        return found
