"""Speech's input and output formats, and the stored sentences in which it passes from a worker to a client."""

from typing import Literal

from pydantic import BaseModel

Markup = Literal["none", "markdown", "ssml"]
SpeechFormat = Literal["wav", "mp3", "opus", "flac", "aac", "pcm", "mulaw"]
#: Each format's other names, which are also extensions of its files.
FORMAT_NAMES: dict[str, SpeechFormat] = {
    "wave": "wav",
    "ogg": "opus",
    "raw": "pcm",
    "ulaw": "mulaw",
    "ul": "mulaw",
    "mu-law": "mulaw",
}
#: The samples in one Opus or FLAC packet. Sentences are padded to whole packets, so that they can be joined.
OPUS_FRAME, FLAC_FRAME = 960, 1152


class Sentence(BaseModel):
    """One encoded sentence in storage. For Opus and FLAC, the file has packets, each after its 2-byte length."""

    url: str
    bytes: int
    format: SpeechFormat
    sample_rate: int
    samples: int

    @property
    def seconds(self) -> float:
        return self.samples / self.sample_rate
