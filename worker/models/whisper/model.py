"""The `whisper` kind's model: from windows to segments, on one of its engines."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from speechfleet.contract.kinds import WhisperSettings
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.engine import Engine
from speechfleet.worker.models.whisper.processor import WhisperProcessor
from speechfleet.worker.models.whisper.transcriber import Query, Text, Transcriber
from speechfleet.worker.models.whisper.vocabulary import Vocabulary


class WhisperModel(Model[Query, Text]):
    processor: WhisperProcessor
    piece_weight = 20

    def __init__(self, settings: WhisperSettings, context: LoadContext) -> None:
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        # The torch engine makes a whole batch's spectrograms on its device.
        self._takes_spectrograms = on_host = context.engine != "torch"
        super().__init__(partial(WhisperProcessor, settings, checkpoint.folder, makes_spectrograms=on_host))
        vocabulary, short = self.processor.vocabulary, settings.short_windows
        self.engine = _open_engine(checkpoint, vocabulary, context)
        self._transcriber = Transcriber(self.engine, vocabulary, checkpoint.shape, short_windows=short)
        self.batch_size = self.engine.batch_seconds
        self._transcriber.warm_up()

    def run(self, inputs: Sequence[Query]) -> list[Text]:
        # Not for short jobs, which would lose a twentieth of their speed to taking the memory again.
        if any(query.window.end > 2 * PART_SECONDS for query in inputs):
            self.engine.release_memory()
        drafts = [self._transcriber.draft(query, self._features(query)) for query in inputs]
        self._transcriber.transcribe(drafts)
        return [Text(draft.said, draft.warnings) for draft in drafts]

    def _features(self, query: Query) -> Any:
        """After a fallback to the CPU, a query may come from another engine's processor."""
        if query.spectrogram and self._takes_spectrograms:
            return query.spectrogram
        return self.engine.features(query.levelled)


def _open_engine(checkpoint: Checkpoint, vocabulary: Vocabulary, context: LoadContext) -> Engine[Any, Any]:
    if context.engine == "torch":
        from speechfleet.worker.models.whisper.torch_engine import TorchEngine

        return TorchEngine(checkpoint, vocabulary, context.threads, context.device)
    if context.engine == "mlx":
        from speechfleet.worker.models.whisper.mlx_engine import MlxEngine

        return MlxEngine(checkpoint, vocabulary, context.cache, context.device)
    from speechfleet.worker.models.whisper.onnx_engine import OnnxEngine

    return OnnxEngine(checkpoint, vocabulary, context.cache, context.threads)
