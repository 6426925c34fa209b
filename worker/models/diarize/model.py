"""The `diarize` kind's model: from a window to its phrases' embeddings, and from an enrolled voice to its own."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import DiarizeSettings
from speechfleet.worker.audio.reference import reference_speech
from speechfleet.worker.audio.samples import RATE
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Arrays, Speaker
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.diarize.clustering import centre
from speechfleet.worker.models.diarize.embedding import embedder_weights, load_embedder
from speechfleet.worker.models.diarize.processor import DiarizeProcessor
from speechfleet.worker.models.diarize.segmentation import Phrase, Segmenter
from speechfleet.worker.models.runtime.hub import onnx_file

_GPU_WINDOWS = 64


def fetch_models(settings: DiarizeSettings, context: LoadContext) -> None:
    onnx_file(settings.segmentation, context.announce)
    embedder_weights(settings.embedding, context)


class DiarizeModel(Model[Window | Speaker, list[Phrase] | Arrays]):
    processor: DiarizeProcessor

    def __init__(self, settings: DiarizeSettings, context: LoadContext) -> None:
        name = f"{settings.segmentation} + {settings.embedding}"
        graph = onnx_file(settings.segmentation, context.announce)
        self._embed = embed = load_embedder(settings.embedding, context)
        context.announce(f"loading {name}", None)
        self._segmenter, self._derive = Segmenter(graph, context), context.derive
        same_speaker, same_voice = (
            settings.same_speaker or embed.same_speaker,
            settings.same_voice or embed.same_voice,
        )
        super().__init__(partial(DiarizeProcessor, name, same_speaker, same_voice, embed.cover))
        # On the CPU, both models are recurrent or small, so a window for each core is faster than all cores on one.
        self._side_by_side = context.threads
        self.batch_size = min(32, 6 * context.threads) if context.device == "cpu" else _GPU_WINDOWS
        self._embed([np.zeros(RATE, np.float32)])

    def run(self, inputs: Sequence[Window | Speaker]) -> list[list[Phrase] | Arrays]:
        with ThreadPoolExecutor(self._side_by_side) as pool:
            windows = [each for each in inputs if isinstance(each, Window)]
            phrases = iter(self._segmenter.phrases(windows, self._embed, pool.map))
        identity = f"{self._embed.identity}-{self._segmenter.identity}"
        return [
            next(phrases) if isinstance(each, Window) else self._derive(each, identity, self._extract)
            for each in inputs
        ]

    def _extract(self, reference: Source) -> Arrays:
        """In the same way as a recording's speakers, so that the two compare."""
        windows = self.processor.windows(0, reference_speech(reference, RATE))
        phrases = [each for own in self._segmenter.phrases(windows, self._embed) for each in own]
        if not phrases:
            raise FleetError(
                "bad_audio", "The diarizer hears nobody in a voice's reference. Add a clearer one."
            )
        # Windows overlap.
        share = (windows[-1].end - windows[0].start) / sum(each.seconds for each in windows)
        return {
            "embedding": centre(phrases),
            "seconds": np.array([share * sum(each.seconds for each in phrases)]),
        }
