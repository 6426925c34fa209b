"""The `diarize` kind's model, which finds and embeds the phrases in a window, and embeds enrolled voices."""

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
from speechfleet.worker.models.diarize.clustering import centroid
from speechfleet.worker.models.diarize.embedding import embedder_weights, load_embedder
from speechfleet.worker.models.diarize.processor import DiarizeProcessor
from speechfleet.worker.models.diarize.segmentation import Segmenter, SpeakerPhrase
from speechfleet.worker.models.runtime.hub import onnx_file

_GPU_BATCH_WINDOWS = 64


def fetch_models(settings: DiarizeSettings, context: LoadContext) -> None:
    onnx_file(settings.segmentation, context.announce)
    embedder_weights(settings.embedding, context)


class DiarizeModel(Model[Window | Speaker, list[SpeakerPhrase] | Arrays]):
    processor: DiarizeProcessor

    def __init__(self, settings: DiarizeSettings, context: LoadContext) -> None:
        name = f"{settings.segmentation} + {settings.embedding}"
        graph = onnx_file(settings.segmentation, context.announce)
        self._embed = load_embedder(settings.embedding, context)
        context.announce(f"loading {name}", None)
        self._segmenter = Segmenter(graph, context)
        self._derive = context.derive
        same_speaker = settings.same_speaker or self._embed.same_speaker
        same_voice = settings.same_voice or self._embed.same_voice
        super().__init__(partial(DiarizeProcessor, name, same_speaker, same_voice, self._embed.coverage))
        # The segmentation and embedding models are too recurrent or small to gain from many cores, so on the CPU each
        # thread runs a window of its own.
        self._threads = context.threads
        self.batch_size = min(32, 6 * context.threads) if context.device == "cpu" else _GPU_BATCH_WINDOWS
        self._embed([np.zeros(RATE, np.float32)])

    def run(self, inputs: Sequence[Window | Speaker]) -> list[list[SpeakerPhrase] | Arrays]:
        with ThreadPoolExecutor(self._threads) as pool:
            windows = [each for each in inputs if isinstance(each, Window)]
            phrases = iter(self._segmenter.phrases(windows, self._embed, pool.map))
        identity = f"{self._embed.identity}-{self._segmenter.identity}"
        return [
            next(phrases) if isinstance(each, Window) else self._derive(each, identity, self._extract)
            for each in inputs
        ]

    def _extract(self, reference: Source) -> Arrays:
        """Embed an enrolled voice in the same way as a recording's speakers, so that the two are comparable."""
        windows = self.processor.windows(0, reference_speech(reference, RATE))
        phrases = [each for in_window in self._segmenter.phrases(windows, self._embed) for each in in_window]
        if not phrases:
            raise FleetError(
                "bad_audio", "The diarizer found no speech in a voice's reference. Add a clearer one."
            )
        # Windows overlap, so scale the phrases' seconds down to count each second once.
        share = (windows[-1].end - windows[0].start) / sum(each.seconds for each in windows)
        return {
            "embedding": centroid(phrases),
            "seconds": np.array([share * sum(each.seconds for each in phrases)]),
        }
