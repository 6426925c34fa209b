"""The `parakeet` kind's model: from windows to tokens, on one of its engines."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from speechfleet.contract.kinds import ParakeetSettings
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Encoded, Engine, Favouring, ParakeetInput, Tokens
from speechfleet.worker.models.parakeet.host_search import HostSearchEngine
from speechfleet.worker.models.parakeet.keyword_trie import keyword_trie
from speechfleet.worker.models.parakeet.processor import ParakeetProcessor
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.residency.probes import trim_heap

#: The minimum time between two calls of `trim_heap`, which returns freed memory to the operating system.
_TRIM_SECONDS = 2
_MAX_CACHED_TRIES = 8
#: On a CPU, attention takes a fifth of the time in windows of 40 s. Windows of 20 s make no more errors.
_CPU_CUT_SECONDS = 20


class ParakeetModel(Model[ParakeetInput, Tokens]):
    processor: ParakeetProcessor
    piece_weight = 20

    def __init__(self, settings: ParakeetSettings, context: LoadContext) -> None:
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        cut_seconds = settings.window_seconds
        if context.device == "cpu":
            cut_seconds = min(cut_seconds, _CPU_CUT_SECONDS)
        super().__init__(partial(ParakeetProcessor, settings, checkpoint.folder, context.fleet, cut_seconds))
        self._vocabulary = self.processor.vocabulary
        self.engine = _open_engine(checkpoint, self._vocabulary, settings, context)
        self._trie_of = lru_cache(_MAX_CACHED_TRIES)(partial(keyword_trie, self._vocabulary.tokens_by_text))
        self.pads = not isinstance(self.engine, HostSearchEngine)
        self.overlaps_batches = context.device.startswith("cuda")
        self.batch_size = self.engine.batch_seconds
        self._trimmed_at = time.monotonic()
        # Run once now, since a missing library or out-of-memory shows only when the model runs.
        self.run([PreparedWindow.of(np.zeros(1, np.float32)).model_input])

    def run(self, inputs: Sequence[ParakeetInput]) -> list[Tokens]:
        return self.start(inputs)()

    def start(self, inputs: Sequence[ParakeetInput]) -> Callable[[], list[Tokens]]:
        # Return freed memory to the system. Batches differ in shape, so the heap would otherwise keep growing.
        if time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            trim_heap()
            self._trimmed_at = time.monotonic()
        encoded = self.engine.encode([each.samples for each in inputs])
        context = self.engine.search_context()

        def finish() -> list[Tokens]:
            with context:
                return self._search(encoded, inputs)

        return finish

    def _search(self, encoded: Sequence[Encoded], inputs: Sequence[ParakeetInput]) -> list[Tokens]:
        plain = [row for row, each in enumerate(inputs) if not each.keywords]
        greedy = self.engine.search([encoded[row] for row in plain]) if plain else []
        found = dict(zip(plain, greedy, strict=True))

        def favour(favourings: dict[int, Favouring]) -> None:
            if favourings:
                tokens = self.engine.search_keywords(
                    [encoded[row] for row in favourings], list(favourings.values())
                )
                found.update(zip(favourings, tokens, strict=True))

        favour(
            {row: Favouring(self._trie_of(each.keywords)) for row, each in enumerate(inputs) if each.keywords}
        )
        # Only the slower keyword search can ban tokens. So a window is decoded again with it only if the first result
        # has a token in an alphabet that the job's language doesn't use, which is rare.
        with_bans = {}
        for row, each in enumerate(inputs):
            banned = self._vocabulary.foreign_to(each.language) if each.language else None
            if banned is not None and banned[found[row][:, 0].astype(int)].any():
                with_bans[row] = Favouring(self._trie_of(each.keywords), banned)
        favour(with_bans)
        return [found[row] for row in range(len(inputs))]


def _open_engine(
    checkpoint: Checkpoint, vocabulary: Vocabulary, settings: ParakeetSettings, context: LoadContext
) -> Engine:
    if context.engine == "torch":
        from speechfleet.worker.models.parakeet.torch_engine import TorchEngine

        return TorchEngine(checkpoint, vocabulary, settings, context)
    if context.engine == "mlx":
        from speechfleet.worker.models.parakeet.mlx_engine import MlxEngine

        return MlxEngine(checkpoint, vocabulary, context.cache, context.device)
    from speechfleet.worker.models.parakeet.onnx_engine import OnnxEngine

    return OnnxEngine(checkpoint, vocabulary, context.cache, context.threads, settings.window_seconds)
