"""The base of the text-to-speech models that can synthesise a batch's utterances on one core each."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from speechfleet.worker.models.base import Model
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsInput

#: An utterance runs about `n ** _CORE_SCALING` times as fast on n cores as on one.
_CORE_SCALING = 0.6

Synthesize = Callable[[Sequence[str]], TtsAudio]


class Synthesizer(Model[TtsInput, list[TtsAudio]]):
    #: How many utterances are synthesised at once, each on its own core.
    parallelism = 1

    @abstractmethod
    def synthesizer_for(self, voice: Any, *, on_one_core: bool) -> Synthesize:
        """A function that synthesises symbols in `voice`. The function is thread-safe, but this method is not."""

    def run(self, inputs: Sequence[TtsInput]) -> list[list[TtsAudio]]:
        """Run utterances in parallel on one core each, or in turn on all cores if a long one makes that faster."""
        lengths = [sum(map(len, each.chunks)) for each in inputs]
        is_sequential = self.parallelism == 1 or max(lengths) * self.parallelism**_CORE_SCALING >= sum(
            lengths
        )
        synthesizers = [self.synthesizer_for(each.voice, on_one_core=not is_sequential) for each in inputs]

        def synthesize(at: int) -> list[TtsAudio]:
            return list(map(synthesizers[at], inputs[at].chunks))

        if is_sequential:
            return list(map(synthesize, range(len(inputs))))
        with ThreadPoolExecutor(self.parallelism) as threads:
            longest_first = sorted(range(len(inputs)), key=lambda at: -lengths[at])
            futures = {at: threads.submit(synthesize, at) for at in longest_first}
        return [futures[at].result() for at in range(len(inputs))]
