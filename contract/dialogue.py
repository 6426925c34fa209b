"""A transcript as dialogue: a line for each speaker's turn."""

import itertools
from collections.abc import Iterable, Iterator

from speechfleet.contract.results import Segment
from speechfleet.contract.words import join_texts


def speaker_lines(segments: Iterable[Segment]) -> Iterator[str]:
    """Lines such as "Ann: Hello.", without line ends. An unknown speaker is "?"."""
    for speaker, turn in itertools.groupby(segments, lambda segment: segment.speaker):
        line = f"{speaker or '?'}: {join_texts(segment.text for segment in turn)}"
        yield " ".join(line.split())
