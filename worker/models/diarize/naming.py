"""What each of a recording's speakers is called."""

import itertools
import math
from collections.abc import Mapping, Sequence

from speechfleet.contract.voices import find_voice
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.speaker import Arrays
from speechfleet.worker.models.diarize.timeline import Span

#: An embedding of this much speech is half noise, which lowers its similarity to every other. That is made up for.
_NOISE_SECONDS = 0.4
#: But no further than for this much, or a stranger's one word could get a name.
_MIN_SECONDS = 1.5


def name_speakers(
    turns: Sequence[Span],
    speakers: Samples | Mapping[int, Samples],
    voices: Mapping[str, Arrays],
    same: float,
) -> dict[int, str]:
    """Each voice names one speaker at most, the most alike first. The rest are numbered as they appear."""
    seconds: dict[int, float] = {}
    for start, end, speaker in turns:
        seconds[speaker] = seconds.get(speaker, 0) + end - start
    pairs = [
        (float(speakers[at] @ own["embedding"]) * _allowance(heard) * _allowance(own["seconds"][0]), at, name)
        for at, heard in seconds.items()
        for name, own in voices.items()
    ]
    names: dict[int, str] = {}
    for similarity, at, name in sorted(pairs, reverse=True):
        if similarity >= same and at not in names and name not in names.values():
            names[at] = name
    labels = (f"SPEAKER_{number:02}" for number in itertools.count())
    free = (label for label in labels if not find_voice(label, voices))
    return {at: names.get(at) or next(free) for at in seconds}


def _allowance(seconds: float) -> float:
    return math.sqrt(1 + _NOISE_SECONDS / max(seconds, _MIN_SECONDS))
