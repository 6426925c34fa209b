"""The `parakeet` kind's model: from windows to tokens, on one of its engines."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from speechfleet.contract.kinds import ParakeetSettings
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Engine, ParakeetInput, Tokens
from speechfleet.worker.models.parakeet.keywords import KeywordSearch, keyword_trie
from speechfleet.worker.models.parakeet.processor import ParakeetProcessor
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.residency.probes import trim_heap

#: The minimum time between two calls of `trim_heap`, which returns freed memory to the operating system.
_TRIM_SECONDS = 2
_MAX_CACHED_TRIES = 8


class ParakeetModel(Model[ParakeetInput, Tokens]):
    processor: ParakeetProcessor
    piece_weight = 20
    pads = True

    def __init__(self, settings: ParakeetSettings, context: LoadContext) -> None:
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        super().__init__(partial(ParakeetProcessor, settings, checkpoint.folder, context.fleet))
        self._vocabulary = self.processor.vocabulary
        self.engine = _open_engine(checkpoint, settings, context)
        self._keyword_search = KeywordSearch(self.engine, checkpoint.shape, self._vocabulary.texts)
        self._trie_of = lru_cache(_MAX_CACHED_TRIES)(keyword_trie)
        self.batch_size = self.engine.batch_seconds
        self._trimmed_at = time.monotonic()
        # Run once now, since a missing library or out-of-memory shows only when the model runs.
        self.run([PreparedWindow.of(np.zeros(1, np.float32)).model_input])

    def run(self, inputs: Sequence[ParakeetInput]) -> list[Tokens]:
        # Return freed memory to the system. Batches differ in shape, so the heap would otherwise keep growing.
        if time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            trim_heap()
            self._trimmed_at = time.monotonic()
        encoded = self.engine.encode([each.samples for each in inputs])
        plain = [window for window, each in zip(encoded, inputs, strict=True) if not each.keywords]
        with_keywords = [window for window, each in zip(encoded, inputs, strict=True) if each.keywords]
        tries = [self._trie_of(each.keywords) for each in inputs if each.keywords]
        greedy = iter(self.engine.search(plain) if plain else ())
        favoured = iter(self._keyword_search(with_keywords, tries))
        found = [next(favoured if each.keywords else greedy) for each in inputs]
        # Only the slower keyword search can ban tokens. So a window is decoded again with it only if the first result
        # has a token in an alphabet that the job's language doesn't use, which is rare.
        for row, each in enumerate(inputs):
            banned = self._vocabulary.foreign_to(each.language) if each.language else None
            if banned is not None and banned[found[row][:, 0].astype(int)].any():
                trie = self._trie_of(each.keywords)
                (found[row],) = self._keyword_search([encoded[row]], [trie], [banned])
        return found


def _open_engine(checkpoint: Checkpoint, settings: ParakeetSettings, context: LoadContext) -> Engine:
    if context.engine == "torch":
        from speechfleet.worker.models.parakeet.torch_engine import TorchEngine

        return TorchEngine(checkpoint, context.device, context.threads)
    if context.engine == "mlx":
        from speechfleet.worker.models.parakeet.mlx_engine import MlxEngine

        return MlxEngine(checkpoint, context.cache, context.device)
    from speechfleet.worker.models.parakeet.onnx_engine import OnnxEngine

    return OnnxEngine(checkpoint, context.cache, context.threads, settings.window_seconds)
