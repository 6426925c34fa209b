"""Naming a recording's speakers after the enrolled voices that they match, or else by number."""

import itertools
import math
from collections.abc import Mapping, Sequence

from speechfleet.contract.voices import find_voice
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.speaker import Arrays
from speechfleet.worker.models.diarize.timeline import SpeakerSpan

#: The embedding of this many seconds of speech is about half noise, which lowers its similarity to any voice.
#: `_noise_correction` uses this to boost the similarities of short speech.
_NOISE_SECONDS = 0.4
#: The similarity of short speech to a voice is boosted, but by no more than at this length. Otherwise a stranger's
#: single word could match an enrolled voice.
_MIN_SECONDS = 1.5


def name_speakers(
    turns: Sequence[SpeakerSpan],
    speakers: Samples | Mapping[int, Samples],
    voices: Mapping[str, Arrays],
    threshold: float,
) -> dict[int, str]:
    """Match each voice to at most one speaker, the most similar first. The rest are numbered as they appear."""
    seconds: dict[int, float] = {}
    for start, end, speaker in turns:
        seconds[speaker] = seconds.get(speaker, 0) + end - start
    pairs = []
    for at, total in seconds.items():
        for name, voice in voices.items():
            similarity = float(speakers[at] @ voice["embedding"]) * _noise_correction(total)
            pairs.append((similarity * _noise_correction(voice["seconds"][0]), at, name))
    names: dict[int, str] = {}
    for similarity, at, name in sorted(pairs, reverse=True):
        if similarity >= threshold and at not in names and name not in names.values():
            names[at] = name
    labels = (f"SPEAKER_{number:02}" for number in itertools.count())
    free = (label for label in labels if not find_voice(label, voices))
    return {at: names.get(at) or next(free) for at in seconds}


def _noise_correction(seconds: float) -> float:
    return math.sqrt(1 + _NOISE_SECONDS / max(seconds, _MIN_SECONDS))
