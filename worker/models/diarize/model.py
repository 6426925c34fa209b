"""The `diarize` kind's model, which finds and embeds the phrases in windows, and embeds enrolled voices."""

import itertools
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
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.diarize.clips import BatchAudio, Clips
from speechfleet.worker.models.diarize.clustering import centroid
from speechfleet.worker.models.diarize.embedding import Map, embedder_weights, load_embedder
from speechfleet.worker.models.diarize.phrase_search import find_phrases
from speechfleet.worker.models.diarize.phrases import WINDOW_SAMPLES, EmbeddedPhrases, WindowGroup
from speechfleet.worker.models.diarize.processor import DiarizeProcessor
from speechfleet.worker.models.diarize.segmentation import Segmenter
from speechfleet.worker.models.recognition.fast_vad import fast_silero
from speechfleet.worker.models.runtime.budget import seconds_that_fit
from speechfleet.worker.models.runtime.hub import onnx_file

_MAX_GPU_WINDOWS = 512
#: An estimate, from the sizes of the LSTM's gates and of the indices that gather a window's phrases.
_GPU_BYTES_PER_WINDOW = 12 * 2**20


def fetch_models(settings: DiarizeSettings, context: LoadContext) -> None:
    onnx_file(settings.segmentation, context.announce)
    embedder_weights(settings.embedding, context)


class DiarizeModel(Model[WindowGroup | Speaker, EmbeddedPhrases | Arrays]):
    processor: DiarizeProcessor
    #: The windows of a minute.
    piece_weight = 12

    def __init__(self, settings: DiarizeSettings, context: LoadContext) -> None:
        name = f"{settings.segmentation} + {settings.embedding}"
        graph = onnx_file(settings.segmentation, context.announce)
        self._embed = load_embedder(settings.embedding, context)
        context.announce(f"loading {name}", None)
        self._segmenter = Segmenter(graph, context)
        self._derive, self._device = context.derive, context.device
        same_speaker = settings.same_speaker or self._embed.same_speaker
        same_voice = settings.same_voice or self._embed.same_voice
        vad = fast_silero(context.cache)
        super().__init__(partial(DiarizeProcessor, name, same_speaker, same_voice, self._embed.coverage, vad))
        # The segmentation and embedding models are too recurrent or small to gain from many cores, so on the CPU each
        # thread runs a window of its own.
        self._threads = context.threads
        self.batch_size = _batch_windows(context)
        self._embed(Clips.whole([np.zeros(RATE, np.float32)], context.device))

    def run(self, inputs: Sequence[WindowGroup | Speaker]) -> list[EmbeddedPhrases | Arrays]:
        groups = [each for each in inputs if isinstance(each, WindowGroup)]
        with ThreadPoolExecutor(self._threads) as pool:
            phrases = iter(self._phrases(groups, pool.map) if groups else ())
        identity = f"{self._embed.identity}-{self._segmenter.identity}"
        return [
            next(phrases) if isinstance(each, WindowGroup) else self._derive(each, identity, self._extract)
            for each in inputs
        ]

    def _phrases(self, groups: Sequence[WindowGroup], map_: Map = map) -> list[EmbeddedPhrases]:
        audio = BatchAudio([group.samples for group in groups], self._device)
        counts = [len(group.ranges) for group in groups]
        ranges = np.concatenate([group.ranges for group in groups]) + audio.offsets.repeat(counts)[:, None]
        windows = Clips(audio, ranges, np.arange(len(ranges)))
        voiced = np.concatenate([group.voiced for group in groups])
        table, clips = find_phrases(windows, self._segmenter.activity(windows, map_), voiced)
        embeddings = self._embed(clips, map_) if len(clips) else np.zeros((0, 0))
        found = EmbeddedPhrases(table, embeddings.astype(np.float16))
        bounds = itertools.accumulate(counts, initial=0)
        return [found.in_windows(first, last) for first, last in itertools.pairwise(bounds)]

    def _extract(self, reference: Source) -> Arrays:
        """Embed an enrolled voice in the same way as a recording's speakers, so that the two are comparable."""
        whole = self.processor.scanned(0, reference_speech(reference, RATE))
        windows = self.processor.windows(whole)
        (found,) = self._phrases([WindowGroup.of(windows, whole)])
        phrases = [each for in_window in found.by_window(windows) for each in in_window]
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


def _batch_windows(context: LoadContext) -> int:
    if context.device == "cpu":
        return min(32, 6 * context.threads)
    seconds = WINDOW_SAMPLES // RATE
    fitting = seconds_that_fit(context.device, _GPU_BYTES_PER_WINDOW // seconds, _MAX_GPU_WINDOWS * seconds)
    return fitting // seconds
