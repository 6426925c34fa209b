"""The `kokoro` kind's model, which blends voices and batches utterances for the network."""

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
from speechfleet.worker.models.kokoro.network import KokoroNetwork
from speechfleet.worker.models.kokoro.processor import Blend, KokoroProcessor
from speechfleet.worker.models.kokoro.vocoder import FRAME, RATE
from speechfleet.worker.models.runtime.budget import seconds_that_fit
from speechfleet.worker.models.synthesis.synthesizer import Synthesize, Synthesizer
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsInput

_UTTERANCES_PER_CORE = 3
_MAX_CORES = 8
_GPU_BATCH_UTTERANCES = 32
#: The max audio that the vocoder makes in one call on a GPU, and the GPU memory that each second of it takes.
_MAX_VOCODER_SECONDS = 300
_VOCODER_BYTES_PER_SECOND = 40 * 2**20
#: A phoneme is audible this many frames earlier than the predicted durations place it.
_EARLY_FRAMES = 2


class KokoroModel(Synthesizer):
    def __init__(self, settings: KokoroSettings, context: LoadContext) -> None:
        self._context = context
        default = read_styles(voice_file(settings, settings.built_in_voices[0], context.announce))
        vocabulary, weights = model_files(settings, context.announce)
        context.announce(f"loading {settings.model}", None)
        torch.set_num_threads(context.threads)
        self._ids: dict[str, int] = json.loads(vocabulary.read_bytes())["model"]["vocab"]
        # "$" is the token for a sentence's start and end, so no text may produce it.
        self._ids.pop("$", None)
        super().__init__(partial(KokoroProcessor, settings, self._ids, RATE))
        self.network = KokoroNetwork(weights, context.device, context.threads)
        #: The max frames in a vocoder batch on CUDA. Zero on other devices, where each utterance is synthesised alone.
        self.max_frames = 0
        if context.device == "cpu":
            self.parallelism = min(context.threads, _MAX_CORES)
            self.batch_size = _UTTERANCES_PER_CORE * self.parallelism if self.parallelism > 1 else 1
        elif context.device.startswith("cuda"):
            self.batch_size = _GPU_BATCH_UTTERANCES
            self.max_frames = (
                seconds_that_fit(context.device, _VOCODER_BYTES_PER_SECOND, _MAX_VOCODER_SECONDS)
                * RATE
                // FRAME
            )
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        self._synthesize([(phonemes.from_text("en-us", "a"), default)])

    def styles_of(self, blend: Blend) -> Samples:
        def mix() -> Arrays:
            voices = list(map(read_styles, blend.paths))
            rows = [each[: min(map(len, voices))] for each in voices]
            return {"styles": np.average(rows, 0, blend.shares).astype(np.float32)}

        return self._context.cached(f"kokoro {blend.stamp}", blend.name, mix)["styles"]

    def synthesizer_for(self, voice: Blend, *, on_one_core: bool) -> Synthesize:
        return partial(
            self._synthesize_one, 1 if on_one_core else self._context.threads, self.styles_of(voice)
        )

    def run(self, inputs: Sequence[TtsInput]) -> list[list[TtsAudio]]:
        if not self.max_frames:
            try:
                return super().run(inputs)
            finally:
                # Utterances may have set torch to one thread, which new threads would inherit, so restore the count.
                torch.set_num_threads(self._context.threads)
        styles = {voice: self.styles_of(voice) for voice in {utterance.voice for utterance in inputs}}
        audio = iter(
            self._synthesize(
                [(chunk, styles[utterance.voice]) for utterance in inputs for chunk in utterance.chunks]
            )
        )
        return [[next(audio) for _ in utterance.chunks] for utterance in inputs]

    def _synthesize_one(self, threads: int, styles: Samples, symbols: Sequence[str]) -> TtsAudio:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return self._synthesize([(symbols, styles)])[0]

    def _synthesize(self, chunks: Sequence[tuple[Sequence[str], Samples]]) -> list[TtsAudio]:
        tokens = [[self._ids[each] for each in symbols] for symbols, _ in chunks]
        rows = [styles[min(len(symbols), len(styles)) - 1] for symbols, styles in chunks]
        return [_with_edges(*each) for each in self.network(tokens, rows, self.max_frames)]


def _with_edges(samples: Samples, edges: Sequence[int]) -> TtsAudio:
    """The audio with the sample at which each phoneme starts, clipped to the audible span.

    Without the clipping, the last phoneme would include the trailing silence.
    """
    shifted = np.subtract(edges, _EARLY_FRAMES * FRAME)
    return TtsAudio(samples, np.clip(shifted, *TtsAudio(samples).loud_span()).tolist())
