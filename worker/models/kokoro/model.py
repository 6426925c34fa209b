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
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.files import model_files, read_styles, voice_file
from speechfleet.worker.models.kokoro.frames import FRAME, RATE
from speechfleet.worker.models.kokoro.network import Prompt
from speechfleet.worker.models.kokoro.precision import open_network
from speechfleet.worker.models.kokoro.processor import Blend, KokoroProcessor
from speechfleet.worker.models.runtime.budget import seconds_that_fit
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.synthesis.synthesizer import Synthesize, Synthesizer
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsInput

_UTTERANCES_PER_CORE = 3
_MAX_CORES = 8
#: A batch on a GPU is large, since the LSTMs' steps take as long for one sentence as for a hundred.
GPU_BATCH_UTTERANCES = 256
#: The max audio that is decoded to frames at once on a GPU, and the GPU memory that each second of it takes.
_MAX_DECODER_SECONDS = 1000
_DECODER_BYTES_PER_SECOND = 2 * 2**20
_TOKENS_PER_SECOND = 15
#: What a load speaks, to warm up and to check its precision. It is short, since on a CPU it adds to the load's time.
_EXAMPLE = "So"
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
        example = self._prompt(phonemes.from_text("en-us", _EXAMPLE), default)
        checkpoint = Checkpoint(weights, torch.device(context.device))
        compiling = Compiling.of(settings.compile, context)
        self.network = open_network(checkpoint, settings.precision, context.threads, example, compiling)
        #: The max tokens that are decoded at once on CUDA. Zero on other devices, where each utterance runs alone.
        self.max_tokens = 0
        if context.device == "cpu":
            self.parallelism = min(context.threads, _MAX_CORES)
            self.batch_size = _UTTERANCES_PER_CORE * self.parallelism if self.parallelism > 1 else 1
        elif context.device.startswith("cuda"):
            self.batch_size = GPU_BATCH_UTTERANCES
            seconds = seconds_that_fit(context.device, _DECODER_BYTES_PER_SECOND, _MAX_DECODER_SECONDS)
            self.max_tokens = seconds * _TOKENS_PER_SECOND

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
        if not self.max_tokens:
            try:
                return super().run(inputs)
            finally:
                # Utterances may have set torch to one thread, which new threads would inherit, so restore the count.
                torch.set_num_threads(self._context.threads)
        styles = {voice: self.styles_of(voice) for voice in {utterance.voice for utterance in inputs}}
        prompts = [self._prompt(chunk, styles[each.voice]) for each in inputs for chunk in each.chunks]
        audio = iter(self._synthesize(prompts))
        return [[next(audio) for _ in utterance.chunks] for utterance in inputs]

    def _synthesize_one(self, threads: int, styles: Samples, symbols: Sequence[str]) -> TtsAudio:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return self._synthesize([self._prompt(symbols, styles)])[0]

    def _synthesize(self, prompts: Sequence[Prompt]) -> list[TtsAudio]:
        return [
            TtsAudio(samples, [edge - _EARLY_FRAMES * FRAME for edge in edges])
            for samples, edges in self.network(prompts, self.max_tokens)
        ]

    def _prompt(self, symbols: Sequence[str], styles: Samples) -> Prompt:
        return Prompt([self._ids[each] for each in symbols], styles[min(len(symbols), len(styles)) - 1])
