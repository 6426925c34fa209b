"""The `kokoro` kind's model: its voices and its batches."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from speechfleet.contract.kinds import KokoroSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.speaker import Arrays
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.kokoro import phonemes
from speechfleet.worker.models.kokoro.files import model_files, read_styles, voice_file
from speechfleet.worker.models.kokoro.network import Network
from speechfleet.worker.models.kokoro.processor import Blend, KokoroProcessor
from speechfleet.worker.models.kokoro.vocoder import FRAME, RATE
from speechfleet.worker.models.runtime.budget import seconds_that_fit
from speechfleet.worker.models.synthesis.synthesizer import Synthesize, Synthesizer
from speechfleet.worker.models.synthesis.utterances import Line, Sound

_UTTERANCES_A_CORE, _MAX_CORES = 3, 8
#: On a GPU: the utterances in a batch, the most sound that the vocoder makes at once, and its memory for a second.
_GPU_UTTERANCES, _MAX_SECONDS, _BYTES_A_SECOND = 32, 300, 40 * 2**20
#: A phoneme is heard this many frames before its place by the durations.
_EARLY_FRAMES = 2


class KokoroModel(Synthesizer):
    def __init__(self, settings: KokoroSettings, context: LoadContext) -> None:
        self._context = context
        default = read_styles(voice_file(settings, settings.built_in_voices[0], context.announce))
        vocabulary, weights = model_files(settings, context.announce)
        context.announce(f"loading {settings.model}", None)
        torch.set_num_threads(context.threads)
        self._ids: dict[str, int] = json.loads(vocabulary.read_bytes())["model"]["vocab"]
        self._ids.pop("$", None)  # It marks the two ends.
        super().__init__(partial(KokoroProcessor, settings, self._ids, RATE))
        self.network, self.max_frames = Network(weights, context.device, context.threads), 0
        if context.device == "cpu":
            self.side_by_side = min(context.threads, _MAX_CORES)
            self.batch_size = _UTTERANCES_A_CORE * self.side_by_side if self.side_by_side > 1 else 1
        elif context.device.startswith("cuda"):
            self.batch_size = _GPU_UTTERANCES
            self.max_frames = seconds_that_fit(context.device, _BYTES_A_SECOND, _MAX_SECONDS) * RATE // FRAME
        # A missing library or a full device shows only when the model runs.
        self._say([(phonemes.from_text("en-us", "a"), default)])

    def styles_of(self, blend: Blend) -> Samples:
        def mix() -> Arrays:
            voices = list(map(read_styles, blend.paths))
            rows = [each[: min(map(len, voices))] for each in voices]
            return {"styles": np.average(rows, 0, blend.shares).astype(np.float32)}

        return self._context.cached(f"kokoro {blend.stamp}", blend.name, mix)["styles"]

    def speaking_as(self, voice: Blend, *, on_one_core: bool) -> Synthesize:
        return partial(self._say_one, 1 if on_one_core else self._context.threads, self.styles_of(voice))

    def run(self, inputs: Sequence[Line]) -> list[list[Sound]]:
        if not self.max_frames:
            try:
                return super().run(inputs)
            finally:
                # The count that any thread sets last is the one that new threads get.
                torch.set_num_threads(self._context.threads)
        styles = {voice: self.styles_of(voice) for voice in {line.voice for line in inputs}}
        sounds = iter(self._say([(chunk, styles[line.voice]) for line in inputs for chunk in line.chunks]))
        return [[next(sounds) for _ in line.chunks] for line in inputs]

    def _say_one(self, threads: int, styles: Samples, symbols: Sequence[str]) -> Sound:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return self._say([(symbols, styles)])[0]

    def _say(self, chunks: Sequence[tuple[Sequence[str], Samples]]) -> list[Sound]:
        tokens = [[self._ids[each] for each in symbols] for symbols, _ in chunks]
        rows = [styles[min(len(symbols), len(styles)) - 1] for symbols, styles in chunks]
        return [_timed(*each) for each in self.network(tokens, rows, self.max_frames)]


def _timed(samples: Samples, edges: Sequence[int]) -> Sound:
    """The durations count silence to the last phoneme, which ends here with the last sound."""
    return Sound(
        samples,
        np.clip(np.subtract(edges, _EARLY_FRAMES * FRAME), *Sound(samples).loud_span()).tolist(),
    )
