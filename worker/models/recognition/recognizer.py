"""What every speech-recognition kind shares: a recording in, as windows, and a transcript out."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from speechfleet.contract.languages import WITHOUT_SPACES
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.worker.audio.decoding.mixdown import distinct_channels
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.vad import Activity
from speechfleet.worker.audio.windows import Window, cut_windows
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.recognition.attribution import Attribution, split_between
from speechfleet.worker.models.recognition.audio_part import AudioPart

_PAUSE_SECONDS = 0.7
UNREAD_SPEECH = "There seems to be speech, but the model found no words in it"

Said = tuple[Segment, str | None]


@dataclass(frozen=True)
class Stretch:
    """The recording up to `until`, from where the last stretch ended. It may hold no speech."""

    window: Window | None
    until: float
    progress: float
    warnings: Sequence[JobWarning] = ()
    #: The channel, from zero, when channels are transcribed separately. A part's last stretch has none.
    channel: int | None = None
    attribution: Attribution | None = None
    channel_name: str | None = None
    #: The segments of a part's channels by their stretches. They are streamed at its end, in order of time.
    held: dict[tuple[int, float], list[Segment]] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        """The seconds of audio that the model must decode."""
        return math.ceil(self.window.seconds) if self.window else 0


@dataclass(frozen=True)
class Passage:
    """What was said in one stretch: each segment, with its language."""

    until: float
    said: list[Said] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)
    channel: int | None = None


def stretches(
    audio: AudioPart,
    done: Sequence[Passage],
    voice: Activity,
    window_seconds: float,
    warnings: Sequence[JobWarning],
) -> Iterator[Stretch]:
    """The last stretch holds the part's true end and its warnings, after the given ones."""
    excerpt, speakers = audio.excerpt, audio.speakers
    # Damage is warned of by both units, in the same words.
    warnings = [*warnings, *excerpt.warnings, *(speakers.warnings if speakers and not audio.number else ())]
    channels: dict[int | None, Samples] = {None: excerpt.samples}
    if excerpt.samples.ndim > 1:
        channels = dict(distinct_channels(excerpt.samples))
        if len(channels) < max(2, excerpt.samples.shape[1]):
            message = (
                "The recording has one channel, or channels that repeat each other. Each sound was read once."
            )
            warnings.append(JobWarning(code="channels_alike", message=message))
    is_streamed = bool(done) and done[-1].channel is None
    held = {
        (each.channel, each.until): [segment for segment, _ in each.said]
        for each in done
        if each.channel is not None and not is_streamed
    }
    attribution = Attribution(speakers.turns) if speakers and None in channels else None
    whole = audio.share(excerpt.end)
    for number, (channel, samples) in enumerate(channels.items()):
        # By time and not by count, since another worker might cut the same sound into other windows.
        start = max((each.until for each in done if each.channel in (channel, None)), default=excerpt.start)
        rest = samples[max(0, round((start - excerpt.start) * RATE)) :]
        name = None if channel is None else audio.channel_names.get(channel, f"CHANNEL_{channel + 1}")
        for window in cut_windows(voice.scan([rest]), window_seconds, start):
            share = (number * whole + audio.share(window.end)) / len(channels)
            yield Stretch(window, window.end, share, (), channel, attribution, name, held)
    yield Stretch(None, excerpt.end, whole, warnings, held=held)


def output(
    stretch: Stretch, said: Sequence[Said] = (), warnings: Sequence[JobWarning] = ()
) -> Output[Passage]:
    if stretch.attribution:
        said = [(each, language) for segment, language in said for each in stretch.attribution.split(segment)]
    if stretch.channel is not None:
        said = [(each, language) for segment, language in said for each in split_between(segment, _has_pause)]
    streamed = [segment for segment, _ in said]
    if stretch.channel is not None:
        for segment in streamed:
            segment.speaker = stretch.channel_name
            for word in segment.words or ():
                word.speaker = segment.speaker
        stretch.held[stretch.channel, stretch.until], streamed = streamed, []
    elif stretch.held:
        streamed = sorted(itertools.chain(*stretch.held.values()), key=lambda segment: segment.start)
    passage = Passage(stretch.until, list(said), [*warnings, *stretch.warnings], stretch.channel)
    return Output(passage, stretch.progress, streamed)


def window_warning(window: Window, code: str, message: str) -> JobWarning:
    start, end = round(window.start, 3), round(window.end, 3)
    return JobWarning(
        code=code, message=f"{message}, from {start:.2f} s to {end:.2f} s.", start=start, end=end
    )


def _has_pause(one: Word, other: Word) -> bool:
    """Long enough for another channel's answer, which must come between the two."""
    return other.start - one.end >= _PAUSE_SECONDS


def transcript(
    model: str, passages: Sequence[Passage], language: str | None, *, translated: bool
) -> Transcript:
    """Join passages. Unless `language` is known, the one spoken longest is reported."""
    spoken: Counter[str] = Counter()
    text: list[str] = []
    spaced = False
    said = [each for passage in passages for each in passage.said]
    if any(passage.channel for passage in passages):
        said.sort(key=lambda each: each[0].start)
    for segment, code in said:
        if code:
            spoken[code] += round(1000 * (segment.end - segment.start))
        was_spaced, spaced = spaced, translated or code not in WITHOUT_SPACES
        text.append(f" {segment.text}" if text and (spaced or was_spaced) else segment.text)
    # Every part warns of the job's options.
    warnings = {each.model_dump_json(): each for passage in passages for each in passage.warnings}
    return Transcript(
        model=model,
        text="".join(text),
        language=language or next((code for code, _ in spoken.most_common(1)), None),
        duration=round(passages[-1].until, 3),
        segments=[segment for segment, _ in said],
        warnings=sorted(warnings.values(), key=lambda each: each.start or 0),
    )
