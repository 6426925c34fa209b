"""A recogniser's items: cutting a part into them, and building each one's output."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from speechfleet.contract.languages import WITHOUT_SPACES
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.worker.audio.decoding.mixdown import distinct_channels
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.vad import Activity
from speechfleet.worker.audio.windows import Window, cut_windows
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.recognition.attribution import Attribution, split_between
from speechfleet.worker.models.recognition.audio_part import AudioPart

#: With split channels, a pause of this length ends a segment, so that another channel's reply can come in between.
_PAUSE_SECONDS = 0.7

#: A segment, and the code of its language if that is known.
SpokenSegment = tuple[Segment, str | None]


@dataclass(frozen=True)
class Stretch:
    """An item of a part: the audio from the previous item's end up to `until` seconds.

    Each window of speech is an item. A last item with no window carries the part's true end and its warnings.
    """

    window: Window | None
    until: float
    progress: float
    warnings: Sequence[JobWarning] = ()
    #: The channel's number from zero, when channels are transcribed separately. A part's last item has None.
    channel: int | None = None
    attribution: Attribution | None = None
    channel_name: str | None = None
    #: With split channels, the segments so far by channel and `until`. The part's items share this dict, and the last
    #: one streams all its segments in order of time.
    held: dict[tuple[int, float], list[Segment]] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        """The seconds of audio that the model must decode."""
        return math.ceil(self.window.seconds) if self.window else 0


@dataclass(frozen=True)
class Passage:
    """The transcript of one item. It is saved in the job's record, so its field names are a stored format."""

    until: float
    said: list[SpokenSegment] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)
    channel: int | None = None


def stretches(
    audio: AudioPart,
    done: Sequence[Passage],
    vad: Activity,
    window_seconds: float,
    warnings: Sequence[JobWarning],
) -> Iterator[Stretch]:
    """Cut a part into items, skipping the audio that `done` covers. `warnings` go on the last item."""
    excerpt = audio.excerpt
    speakers = audio.speakers
    warnings = [*warnings, *excerpt.warnings]
    if speakers and not audio.number:
        # The diarizer warns of damage in the same words, so `transcript` drops those duplicates.
        warnings += speakers.warnings
    channels: dict[int | None, Samples] = {None: excerpt.samples}
    if excerpt.samples.ndim > 1:
        channels = dict(distinct_channels(excerpt.samples))
        if len(channels) < max(2, excerpt.samples.shape[1]):
            message = (
                "The recording has one channel, or channels that repeat each other. Copies were skipped."
            )
            warnings.append(JobWarning(code="channels_alike", message=message))
    is_streamed = bool(done) and done[-1].channel is None
    held = {
        (each.channel, each.until): [segment for segment, _ in each.said]
        for each in done
        if each.channel is not None and not is_streamed
    }
    attribution = Attribution(speakers.turns) if speakers and None in channels else None
    part_progress = audio.share(excerpt.end)
    for number, (channel, samples) in enumerate(channels.items()):
        # Resume by time and not by count, since another worker might cut the same audio into different windows.
        start = max((each.until for each in done if each.channel in (channel, None)), default=excerpt.start)
        rest = samples[max(0, round((start - excerpt.start) * RATE)) :]
        name = None if channel is None else audio.channel_names.get(channel, f"CHANNEL_{channel + 1}")
        for window in cut_windows(vad.scan([rest]), window_seconds, start):
            progress = (number * part_progress + audio.share(window.end)) / len(channels)
            yield Stretch(
                window,
                until=window.end,
                progress=progress,
                channel=channel,
                attribution=attribution,
                channel_name=name,
                held=held,
            )
    yield Stretch(None, excerpt.end, part_progress, warnings, held=held)


def output(
    item: Stretch, said: Sequence[SpokenSegment] = (), warnings: Sequence[JobWarning] = ()
) -> Output[Passage]:
    """Build an item's output from its segments: assign speakers, and choose what to stream now."""
    if item.attribution:
        said = _split_segments(said, item.attribution.split)
    if item.channel is not None:
        said = _split_segments(said, partial(split_between, are_apart=_has_pause))
    streamed = [segment for segment, _ in said]
    if item.channel is not None:
        for segment in streamed:
            segment.speaker = item.channel_name
            for word in segment.words or ():
                word.speaker = segment.speaker
        item.held[item.channel, item.until] = streamed
        streamed = []
    elif item.held:
        streamed = sorted(itertools.chain(*item.held.values()), key=lambda segment: segment.start)
    value = Passage(item.until, list(said), [*warnings, *item.warnings], item.channel)
    return Output(value, item.progress, streamed)


def _split_segments(
    said: Sequence[SpokenSegment], split: Callable[[Segment], list[Segment]]
) -> list[SpokenSegment]:
    return [(each, language) for segment, language in said for each in split(segment)]


def _has_pause(one: Word, other: Word) -> bool:
    return other.start - one.end >= _PAUSE_SECONDS


def transcript(
    model: str, values: Sequence[Passage], language: str | None, *, translated: bool
) -> Transcript:
    """Join the items' transcripts. Unless `language` is given, the one spoken for longest is reported."""
    milliseconds: Counter[str] = Counter()
    text: list[str] = []
    spaced = False
    said = [each for value in values for each in value.said]
    if any(value.channel for value in values):
        said.sort(key=lambda each: each[0].start)
    for segment, code in said:
        if code:
            milliseconds[code] += round(1000 * (segment.end - segment.start))
        was_spaced = spaced
        spaced = translated or code not in WITHOUT_SPACES
        if text and (spaced or was_spaced):
            text.append(" ")
        text.append(segment.text)
    # Every part repeats the warnings about the job's options, so duplicates are dropped.
    warnings = {each.model_dump_json(): each for value in values for each in value.warnings}
    return Transcript(
        model=model,
        text="".join(text),
        language=language or next((code for code, _ in milliseconds.most_common(1)), None),
        duration=round(values[-1].until, 3),
        segments=[segment for segment, _ in said],
        warnings=sorted(warnings.values(), key=lambda each: each.start or 0),
    )
