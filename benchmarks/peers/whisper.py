"""faster-whisper in int8, greedy, with no temperature fallback to slow it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

from harness.corpus import Clip, Transcriber
from speechfleet.host.cpus import usable_cores
from speechfleet.worker.models.runtime.hub import model_folder

# The program hides torch and transformers. CTranslate2 would import them, a wait that its own users don't have.
_PROGRAM = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from faster_whisper import WhisperModel
model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=int(sys.argv[2]))
segments, _ = model.transcribe(sys.argv[3], "en", beam_size=1, temperature=0, without_timestamps=True)
print(*(segment.text for segment in segments))
"""


def convert_for_peer(model: str, folder: Path) -> str:
    """Convert a hub model to CTranslate2's int8 format, and return the folder."""
    source = model_folder(model, None, lambda *_: None)
    copied = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(str(source), copy_files=copied).convert(str(folder), quantization="int8")
    return str(folder)


def peer_command(converted: str, clip: Clip) -> list[str]:
    """A command that starts faster-whisper from cold and transcribes one clip."""
    return [sys.executable, "-c", _PROGRAM, converted, str(usable_cores()), str(clip.path)]


def peer_settings(converted: str) -> dict[str, Transcriber]:
    cores = usable_cores()
    on_all_cores = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=cores)
    replicas = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=1, num_workers=cores)
    return {
        "sequential": _transcriber(on_all_cores, 1),
        "no timestamps": _transcriber(on_all_cores, 1, without_timestamps=True),
        "batched": _transcriber(BatchedInferencePipeline(on_all_cores), 1, batch_size=16),
        "a replica per core": _transcriber(replicas, cores, without_timestamps=True),
    }


def _transcriber(
    engine: WhisperModel | BatchedInferencePipeline, threads: int, **options: object
) -> Transcriber:
    def transcribe(clip: Clip, language: str | None) -> str:
        segments, _ = engine.transcribe(str(clip.path), language, beam_size=1, temperature=0, **options)
        return "".join(segment.text for segment in segments)

    def run(clips: list[Clip], language: str | None) -> list[str]:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda clip: transcribe(clip, language), clips))

    return run
