"""Synthesises two sentences, with the same samples on every run: python tests/rig/sample.py sample.wav

The Piper voice was trained on the public-domain LJ Speech corpus. The sentences are given as
phonemes, so that no change to the phonemiser or to the fleet changes them.
"""

import json
import sys
import wave
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray

RATE = 22_050
SENTENCES = {
    "The weather is lovely this morning, so we are walking to the market.": (
        "ðə wˈɛðɚɹ ɪz lˈʌvli ðɪs mˈɔːɹnɪŋ, sˌoʊ wiː ɑːɹ wˈɔːkɪŋ tə ðə mˈɑːɹkɪt."
    ),
    "Please call your brother before the train leaves the station.": (
        "plˈiːz kˈɔːl jʊɹ bɹˈʌðɚ bᵻfˌoːɹ ðə tɹˈeɪn lˈiːvz ðə stˈeɪʃən."
    ),
}
_REPOSITORY = "rhasspy/piper-voices"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _fetch(name: str) -> str:
    cached = try_to_load_from_cache(_REPOSITORY, name)
    return cached if isinstance(cached, str) else hf_hub_download(_REPOSITORY, name)


@cache
def speak(phonemes: str) -> NDArray[np.float32]:
    ids = json.loads(Path(_fetch(f"{_VOICE}.json")).read_bytes())["phoneme_id_map"]
    # The voice expects a start mark, an end mark, and a blank after every symbol.
    symbols = []
    for symbol in f"^{phonemes}":
        symbols += ids[symbol] + ids["_"]
    symbols += ids["$"]
    inputs = {
        "input": np.array([symbols]),
        "input_lengths": np.array([len(symbols)]),
        "scales": np.array([0, 1.1, 0], np.float32),  # No noise, so that every run gives the same audio.
    }
    samples = onnxruntime.InferenceSession(_fetch(_VOICE)).run(None, inputs)[0].reshape(-1)
    return np.pad(0.7 * samples / np.abs(samples).max(), RATE // 4)


def main(path: Path) -> None:
    samples = np.concatenate([speak(phonemes) for phonemes in SENTENCES.values()])
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32_767).astype("<i2").tobytes())
    print(f"Synthesised {path}: {' '.join(SENTENCES)}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
