"""The faster form of Silero's VAD, which is converted once."""

from pathlib import Path

from speechfleet.worker.audio.vad import silero_file
from speechfleet.worker.models.runtime.conversions import converted


def fast_silero(cache: Path) -> Path:
    """The graph to give to `SileroVad` or `ThoroughVad`, for a kind that runs the VAD over all of its audio."""

    def convert(folder: Path) -> None:
        # Importing `onnx` would add a few tenths of a second to every load.
        from speechfleet.worker.models.recognition.silero_graph import write_graph

        write_graph(silero_file(), folder / "model.onnx")

    return converted(silero_file(), cache, "silero1", convert) / "model.onnx"
