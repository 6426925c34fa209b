"""What the `whisper` kind's processor sends to its model, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from speechfleet.contract.results import JobWarning, Segment
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.features import Spectrogram
from speechfleet.worker.models.whisper.words import WordTiming


@dataclass(frozen=True)
class DecodeOptions:
    """The options that a part's windows share."""

    language: str | None
    translate: bool
    #: The tokens of the keywords and the prompt, which go before every window.
    context: Sequence[int]
    #: Identifies the job, so that its windows share one `LanguageTracker`.
    job_key: str
    #: Whether the window is in the recording's last part, where the recording itself may cut speech off.
    is_in_last_part: bool = True
    words: bool = False
    scores: bool = False


class WhisperInput(NamedTuple):
    """The model's input for one window."""

    window: Window
    #: The window's samples at a standard level, and their spectrogram if the processor has computed it.
    levelled: Samples
    spectrogram: Spectrogram | None
    decode_options: DecodeOptions
    #: The spans to detect the language in. Where the job names its language, they serve to check it, or are empty.
    spans: list[tuple[float, float]]


class Passage(NamedTuple):
    """The segments from one decoding. A window that was cut and decoded again has several passages."""

    segments: list[Segment]
    language: str | None
    #: What the processor needs to time the segments' words, if it is to.
    timing: WordTiming | None
    #: Whether the model may have made up words after the sound's end.
    may_run_on: bool


class WhisperAnswer(NamedTuple):
    """The model's answer for one window."""

    passages: list[Passage]
    warnings: list[JobWarning]
