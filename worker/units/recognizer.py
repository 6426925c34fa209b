"""What every speech-recognition kind shares: a recording in, as windows, and a transcript out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from speechfleet.contract.languages import WITHOUT_SPACES
from speechfleet.contract.results import JobWarning, Segment, Transcript
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.samples import RATE
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import Window, cut_windows
from speechfleet.worker.units.base import Output


@dataclass(frozen=True)
class Stretch:
    """The recording up to `until`, from where the last stretch ended. It may hold no speech."""

    window: Window | None
    until: float
    progress: float
    warnings: Sequence[JobWarning] = ()


@dataclass(frozen=True)
class Passage:
    """What was said in one stretch: each segment, with its language."""

    until: float
    said: list[tuple[Segment, str | None]] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)


def stretches(
    audio: AudioPart,
    done: Sequence[Passage],
    voice: VoiceActivity,
    window_seconds: float,
    warnings: Sequence[JobWarning],
) -> Iterator[Stretch]:
    """The last stretch holds the part's true end and its warnings, after the given ones."""
    excerpt = audio.read(voice)
    whole = excerpt.end if excerpt.place == "last" else max(audio.reader.source.seconds, excerpt.end)

    def share(until: float) -> float:
        return (until - excerpt.start) / (whole or 1)

    # By time and not by count, since another worker might cut the same sound into other windows.
    start = done[-1].until if done else excerpt.start
    rest = excerpt.samples[max(0, round((start - excerpt.start) * RATE)) :]
    for window in cut_windows(voice.scan([rest]), window_seconds, start):
        yield Stretch(window, window.end, share(window.end))
    yield Stretch(None, excerpt.end, share(excerpt.end), [*warnings, *excerpt.warnings])


def output(
    stretch: Stretch, said: Sequence[tuple[Segment, str | None]] = (), warnings: Sequence[JobWarning] = ()
) -> Output[Passage]:
    passage = Passage(stretch.until, list(said), [*warnings, *stretch.warnings])
    return Output(passage, stretch.progress, [segment for segment, _ in said])


def transcript(
    model: str, passages: Sequence[Passage], language: str | None, *, translated: bool
) -> Transcript:
    """Join passages. Unless `language` is known, the one spoken longest is reported."""
    spoken: Counter[str] = Counter()
    text: list[str] = []
    spaced = False
    for segment, code in (each for passage in passages for each in passage.said):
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
        segments=[segment for passage in passages for segment, _ in passage.said],
        warnings=sorted(warnings.values(), key=lambda each: each.start or 0),
    )
