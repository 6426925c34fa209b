"""faster-whisper in int8, greedy, with no temperature fallback to slow it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel
from harness.corpus import Clip, Transcriber

from speechfleet.host.cpus import usable_cores
from speechfleet.worker.models.runtime.hub import model_folder

# CTranslate2 imports torch and transformers where they are installed, which its own users needn't wait for.
_PROGRAM = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from faster_whisper import WhisperModel
model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=int(sys.argv[2]))
segments, _ = model.transcribe(sys.argv[3], "en", beam_size=1, temperature=0, without_timestamps=True)
print(*(segment.text for segment in segments))
"""


def convert_for_peer(model: str, folder: Path) -> str:
    source = model_folder(model, None, lambda *_: None)
    copied = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(str(source), copy_files=copied).convert(str(folder), quantization="int8")
    return str(folder)


def peer_command(converted: str, clip: Clip) -> list[str]:
    return [sys.executable, "-c", _PROGRAM, converted, str(usable_cores()), str(clip.path)]


def peer_settings(converted: str) -> dict[str, Transcriber]:
    cores = usable_cores()
    whole = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=cores)
    replicas = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=1, num_workers=cores)
    return {
        "sequential": _contender(whole, 1),
        "no timestamps": _contender(whole, 1, without_timestamps=True),
        "batched": _contender(BatchedInferencePipeline(whole), 1, batch_size=16),
        "a replica per core": _contender(replicas, cores, without_timestamps=True),
    }


def _contender(
    engine: WhisperModel | BatchedInferencePipeline, threads: int, **options: object
) -> Transcriber:
    def one(clip: Clip, language: str | None) -> str:
        segments, _ = engine.transcribe(str(clip.path), language, beam_size=1, temperature=0, **options)
        return "".join(segment.text for segment in segments)

    def run(clips: list[Clip], language: str | None) -> list[str]:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda clip: one(clip, language), clips))

    return run
