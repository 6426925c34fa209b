"""A recogniser's items: cutting a part into them, and building each one's output."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from speechfleet.contract.results import JobWarning, Segment, Word
from speechfleet.worker.audio.decoding.mixdown import distinct_channels
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.vad import Vad
from speechfleet.worker.audio.windows import Window, cut_windows
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.recognition.attribution import Attribution, split_between
from speechfleet.worker.models.recognition.audio_part import AudioPart

#: With split channels, a pause of this length ends a segment, so that another channel's reply can come in between.
_PAUSE_SECONDS = 0.7

#: A segment, and the code of its language if that is known.
SpokenSegment = tuple[Segment, str | None]


@dataclass(frozen=True)
class AudioItem:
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
    #: With split channels, the segments that wait to be streamed, by channel and `until`. A part's items share this
    #: dict, and the last item streams them all, so that the channels are interleaved in order of time.
    held: dict[tuple[int, float], list[Segment]] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        """The seconds of audio that the model must decode."""
        return math.ceil(self.window.seconds) if self.window else 0


@dataclass(frozen=True)
class ItemTranscript:
    """The transcript of one item. It is saved in the job's record, so its field names are a stored format."""

    until: float
    said: list[SpokenSegment] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)
    channel: int | None = None
    #: The seconds of speech that the model made no sense of, as with a language that it doesn't know.
    unrecognised_seconds: float = 0


def audio_items(
    audio: AudioPart,
    done: Sequence[ItemTranscript],
    vad: Vad,
    window_seconds: float,
    warnings: Sequence[JobWarning],
) -> Iterator[AudioItem]:
    """Cut a part into items, skipping the audio that `done` covers. `warnings` go on the last item."""
    decoded = audio.decoded
    speakers = audio.speakers
    warnings = [*warnings, *decoded.warnings]
    if speakers and not audio.number:
        # The first part carries the diarizer's warnings. Those about damaged audio repeat the recogniser's own, and
        # `transcript` drops the duplicates.
        warnings += speakers.warnings
    channels: dict[int | None, Samples] = {None: decoded.samples}
    if decoded.samples.ndim > 1:
        channels = dict(distinct_channels(decoded.samples))
        if len(channels) < max(2, decoded.samples.shape[1]):
            message = (
                "The recording has one channel, or channels that repeat each other. Copies were skipped."
            )
            warnings.append(JobWarning(code="channels_alike", message=message))
    elif decoded.separated:
        channels = dict(enumerate(decoded.separated))
    is_split = decoded.samples.ndim > 1
    is_streamed = bool(done) and done[-1].channel is None
    held = {
        (each.channel, each.until): [segment for segment, _ in each.said]
        for each in done
        if each.channel is not None and not is_streamed
    }
    attribution = Attribution(speakers.turns) if speakers and not is_split else None
    part_progress = audio.progress_at(decoded.end)
    for number, (channel, samples) in enumerate(channels.items()):
        # Resume by time and not by count, since another worker might cut the same audio into different windows.
        start = max((each.until for each in done if each.channel in (channel, None)), default=decoded.start)
        rest = samples[max(0, round((start - decoded.start) * RATE)) :]
        name = None
        if is_split and channel is not None:
            name = audio.channel_names.get(channel, f"CHANNEL_{channel + 1}")
        for window in cut_windows(vad.scan([rest]), window_seconds, start):
            progress = (number * part_progress + audio.progress_at(window.end)) / len(channels)
            yield AudioItem(
                window,
                until=window.end,
                progress=progress,
                channel=channel,
                attribution=attribution,
                channel_name=name,
                held=held,
            )
    yield AudioItem(None, decoded.end, part_progress, warnings, held=held)


def output(
    item: AudioItem,
    said: Sequence[SpokenSegment] = (),
    warnings: Sequence[JobWarning] = (),
    unrecognised_seconds: float = 0,
) -> Output[ItemTranscript]:
    """Build an item's output from its segments: assign speakers, and choose what to stream now."""
    if item.attribution:
        said = _split_segments(said, item.attribution.split)
    if item.channel is not None:
        said = _split_segments(said, partial(split_between, are_apart=_has_pause))
    streamed = [segment for segment, _ in said]
    if item.channel_name:
        for segment in streamed:
            segment.speaker = item.channel_name
            for word in segment.words or ():
                word.speaker = segment.speaker
    if item.channel is not None:
        item.held[item.channel, item.until] = streamed
        streamed = []
    elif item.held:
        streamed = sorted(itertools.chain(*item.held.values()), key=lambda segment: segment.start)
    value = ItemTranscript(
        item.until, list(said), [*warnings, *item.warnings], item.channel, unrecognised_seconds
    )
    return Output(value, item.progress, streamed)


def _split_segments(
    said: Sequence[SpokenSegment], split: Callable[[Segment], list[Segment]]
) -> list[SpokenSegment]:
    return [(each, language) for segment, language in said for each in split(segment)]


def _has_pause(one: Word, other: Word) -> bool:
    return other.start - one.end >= _PAUSE_SECONDS
