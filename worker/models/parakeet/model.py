"""The `parakeet` kind's model: from windows to tokens, on one of its engines."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from speechfleet.contract.kinds import ParakeetSettings
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Engine, Query, Tokens
from speechfleet.worker.models.parakeet.keywords import KeywordSearch, keyword_tree
from speechfleet.worker.models.parakeet.processor import ParakeetProcessor
from speechfleet.worker.models.parakeet.second_pass import Sound
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.residency.probes import trim_heap

_TRIM_SECONDS = 2
_KEPT_KEYWORD_LISTS = 8


class ParakeetModel(Model[Query, Tokens]):
    processor: ParakeetProcessor
    piece_weight = 20
    pads = True

    def __init__(self, settings: ParakeetSettings, context: LoadContext) -> None:
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        super().__init__(partial(ParakeetProcessor, settings, checkpoint.folder, context.fleet))
        self._vocabulary = self.processor.vocabulary
        self.engine = _open_engine(checkpoint, settings, context)
        self._favour_keywords = KeywordSearch(self.engine, checkpoint.shape, self._vocabulary.texts)
        self._tree_of = lru_cache(_KEPT_KEYWORD_LISTS)(keyword_tree)
        self.batch_size, self._trimmed_at = self.engine.batch_seconds, time.monotonic()
        # A missing library or a full device shows only when the model runs.
        self.run([Sound.of(np.zeros(1, np.float32)).query])

    def run(self, inputs: Sequence[Query]) -> list[Tokens]:
        # Each batch has other shapes, so over a long recording the heap would creep up.
        if time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            trim_heap()
            self._trimmed_at = time.monotonic()
        encoded = self.engine.encode([query.samples for query in inputs])
        plain = [window for window, query in zip(encoded, inputs, strict=True) if not query.keywords]
        steered = [window for window, query in zip(encoded, inputs, strict=True) if query.keywords]
        trees = [self._tree_of(query.keywords) for query in inputs if query.keywords]
        greedy = iter(self.engine.search(plain) if plain else ())
        favoured = iter(self._favour_keywords(steered, trees))
        found = [next(favoured if query.keywords else greedy) for query in inputs]
        # Few windows write a foreign token, so only those go through the slower search that can forbid one.
        for row, query in enumerate(inputs):
            banned = self._vocabulary.foreign_to(query.language) if query.language else None
            if banned is not None and banned[found[row][:, 0].astype(int)].any():
                (found[row],) = self._favour_keywords(
                    [encoded[row]], [self._tree_of(query.keywords)], [banned]
                )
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
