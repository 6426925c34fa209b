"""The `whisper` kind's model: from windows to segments, on one of its engines."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from speechfleet.contract.kinds import WhisperSettings
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.recognition.fast_vad import fast_silero
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.engine import Engine
from speechfleet.worker.models.whisper.pieces import WhisperAnswer, WhisperInput
from speechfleet.worker.models.whisper.processor import WhisperProcessor
from speechfleet.worker.models.whisper.transcriber import Transcriber
from speechfleet.worker.models.whisper.vocabulary import Vocabulary


class WhisperModel(Model[WhisperInput, WhisperAnswer]):
    processor: WhisperProcessor
    piece_weight = 20

    def __init__(self, settings: WhisperSettings, context: LoadContext) -> None:
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        # The processor computes spectrograms, except for the torch engine, which does so on its
        # device for a whole batch.
        on_host = context.engine != "torch"
        self._takes_spectrograms = on_host
        vad_graph = fast_silero(context.cache)
        super().__init__(
            partial(WhisperProcessor, settings, checkpoint.folder, vad_graph, makes_spectrograms=on_host)
        )
        vocabulary = self.processor.vocabulary
        self.engine = _open_engine(checkpoint, vocabulary, context)
        self._transcriber = Transcriber(
            self.engine, vocabulary, checkpoint.shape, short_windows=settings.short_windows
        )
        self.batch_size = self.engine.batch_seconds
        self._transcriber.warm_up()

    def run(self, inputs: Sequence[WhisperInput]) -> list[WhisperAnswer]:
        # Memory is released only during long recordings, since reallocating it would slow short jobs by 5%.
        if any(model_input.window.end > 2 * PART_SECONDS for model_input in inputs):
            self.engine.release_memory()
        drafts = [self._transcriber.draft(model_input, self._features(model_input)) for model_input in inputs]
        self._transcriber.transcribe(drafts)
        return [WhisperAnswer(draft.passages, draft.warnings) for draft in drafts]

    def _features(self, model_input: WhisperInput) -> Any:
        """The engine's features for a window, reusing the processor's spectrogram if there is one that it can take.

        After a fallback to the CPU, the input may have been prepared for another engine.
        """
        if model_input.spectrogram and self._takes_spectrograms:
            return model_input.spectrogram
        return self.engine.features(model_input.levelled)


def _open_engine(checkpoint: Checkpoint, vocabulary: Vocabulary, context: LoadContext) -> Engine[Any, Any]:
    if context.engine == "torch":
        from speechfleet.worker.models.whisper.torch_engine import TorchEngine

        return TorchEngine(checkpoint, vocabulary, context.threads, context.device)
    if context.engine == "mlx":
        from speechfleet.worker.models.whisper.mlx_engine import MlxEngine

        return MlxEngine(checkpoint, vocabulary, context.cache, context.device)
    from speechfleet.worker.models.whisper.onnx_engine import OnnxEngine

    return OnnxEngine(checkpoint, vocabulary, context.cache, context.threads)
