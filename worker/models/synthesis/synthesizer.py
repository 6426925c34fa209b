"""The model that every kind that speaks shares: from utterances' phonemes to their sound."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from speechfleet.worker.models.base import Model
from speechfleet.worker.models.synthesis.utterances import Line, Sound

#: One utterance on n cores is about n to this power times as fast as on one.
_SCALING = 0.6

Synthesize = Callable[[Sequence[str]], Sound]


class Synthesizer(Model[Line, list[Sound]]):
    #: How many utterances it synthesizes at once, each on a core of its own.
    side_by_side = 1

    @abstractmethod
    def speaking_as(self, voice: Any, *, on_one_core: bool) -> Synthesize:
        """`voice` is that of a `VoiceModel`. Only the function that it returns may be called from other threads."""

    def run(self, inputs: Sequence[Line]) -> list[list[Sound]]:
        """Utterances use the cores better side by side than in turn, unless one is much the longest."""
        lengths = [sum(map(len, line.chunks)) for line in inputs]
        in_turn = self.side_by_side == 1 or max(lengths) * self.side_by_side**_SCALING >= sum(lengths)
        speakers = [self.speaking_as(line.voice, on_one_core=not in_turn) for line in inputs]

        def say(at: int) -> list[Sound]:
            return list(map(speakers[at], inputs[at].chunks))

        if in_turn:
            return list(map(say, range(len(inputs))))
        with ThreadPoolExecutor(self.side_by_side) as threads:
            longest_first = sorted(range(len(inputs)), key=lambda at: -lengths[at])
            said = {at: threads.submit(say, at) for at in longest_first}
        return [said[at].result() for at in range(len(inputs))]
