"""`tts-kokoro` through the whole fleet against kokoro-onnx in this process, and words' times against `align`.

make bench-kokoro SPEECH=/path/to/speech [ARGS="--only rate"]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from kokoro_onnx import Kokoro

from harness.corpus import Clip, error_rate, read_set
from harness.measuring import timed
from harness.report import speech_folder
from harness.synthesis import SENTENCES, compare, first_audio_ms
from harness.testbed import Testbed, open_testbed
from rig import media
from rig.kokoro import MODEL, kokoro_voices
from rig.timing import all_words, boundary_errors
from speechfleet.contract.kinds import KOKORO_VOICES
from speechfleet.host.cpus import usable_cores
from speechfleet.worker.models.kokoro.files import read_styles
from speechfleet.worker.models.runtime.hub import model_file

VOICE = "af_heart"
_SCORED_LINES = 36
#: A language and a sentence in it, for each first letter of Kokoro's voices.
_IN_EACH_LANGUAGE = {
    "a": ("en", SENTENCES[0]),
    "b": ("en", SENTENCES[0]),
    "e": (
        "es",
        "El barco salió del puerto poco después del amanecer, y los niños se durmieron sobre las maletas.",
    ),
    "f": (
        "fr",
        "Le bateau a quitté le port peu après le lever du soleil, et les enfants dorment sur les valises.",
    ),
    "h": ("hi", "आज मौसम बहुत अच्छा है और हम सब घर जा रहे हैं।"),
    "i": ("it", "La nave ha lasciato il porto poco dopo il mattino, e i bambini dormono sulle valigie."),
    "p": ("pt", "O barco saiu do porto pouco depois do amanhecer, e as crianças dormiram sobre as malas."),
}


def open_peer(folder: Path, threads: int) -> Kokoro:
    voices = folder / "voices.npz"
    np.savez(voices, **{VOICE: read_styles(kokoro_voices() / f"{VOICE}.bin")[:, None]})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    graph = model_file(MODEL, "onnx/model.onnx", None, lambda *_: None)
    return Kokoro.from_session(onnxruntime.InferenceSession(str(graph), options), str(voices))


def synthesise(peer: Kokoro, texts: Sequence[str], threads: int) -> list[np.ndarray]:
    with ThreadPoolExecutor(threads) as pool:
        return [samples for samples, _ in pool.map(partial(peer.create, voice=VOICE), texts)]


def rate(testbed: Testbed, _: Path) -> None:
    """Compare characters a second with the peer's fastest setting, which one trial of each finds."""
    cores = usable_cores()
    sentences = SENTENCES * 2
    text = " ".join(sentences)
    on_all_cores, on_one_core = open_peer(testbed.folder, cores), open_peer(testbed.folder, 1)
    shares = [" ".join(each) for each in np.array_split(sentences, cores)]
    settings = {
        "the whole text on all cores": partial(synthesise, on_all_cores, [text], 1),
        "a sentence on each core": partial(synthesise, on_one_core, sentences, cores),
        "a share of the text on each core": partial(synthesise, on_one_core, shares, cores),
    }
    best = min(settings, key=lambda name: timed(settings[name]))

    def ours() -> float:
        return len(text) / timed(
            lambda: testbed.fleet.speak(text, voice=VOICE).save(testbed.folder / "ours.wav")
        )

    compare(f"Characters a second, the peer with {best}", ours, lambda: len(text) / timed(settings[best]), 3)
    own = len(media.decode(testbed.folder / "ours.wav")[0])
    peer = sum(map(len, synthesise(on_all_cores, [text], 1)))
    print(f"The text lasts {own / 24_000:.1f} s, and the peer's {peer / 24_000:.1f} s.")


def first_audio(testbed: Testbed, _: Path) -> None:
    peer = open_peer(testbed.folder, usable_cores())

    async def first_chunk(text: str) -> float:
        start = time.perf_counter()
        times = [time.perf_counter() async for _ in peer.create_stream(text, VOICE)]
        # ONNX Runtime's threads spin for a while after a run, and would slow the fleet.
        await asyncio.sleep(0.2)
        return 1000 * (times[0] - start)

    for name, text in (
        ("a paragraph", " ".join(SENTENCES[:3])),
        ("one sentence", SENTENCES[0]),
        ("four words", SENTENCES[1]),
    ):
        compare(
            f"First audio, ms: {name}",
            partial(first_audio_ms, testbed.fleet, text, voice=VOICE),
            lambda text=text: asyncio.run(first_chunk(text)),
            5,
        )


def errors(testbed: Testbed, speech: Path) -> None:
    """Score each side's speech by the word error rate of Parakeet's transcript."""
    lines = read_set(speech / "chapters")[:_SCORED_LINES]
    texts = [f"{line.text.capitalize().rstrip('.')}." for line in lines]
    jobs = [testbed.fleet.speak(text, voice=VOICE) for text in texts]
    ours = [job.result().audio for job in jobs]
    theirs = [
        media.save(testbed.folder / f"{number}.wav", media.resample(samples, 24_000, media.RATE))
        for number, samples in enumerate(synthesise(open_peer(testbed.folder, 1), texts, usable_cores()))
    ]
    for name, paths in (("speechfleet", ours), ("kokoro-onnx", theirs)):
        jobs = [testbed.fleet.transcribe(path, unit="asr-parakeet") for path in paths]
        transcripts = [job.result().text for job in jobs]
        print(
            f"{name}: {error_rate(lines, transcripts):.2f}% of {len(' '.join(texts).split())} words",
            flush=True,
        )


def voices(testbed: Testbed, _: Path) -> None:
    """Every voice speaks a sentence, which Parakeet transcribes. Parakeet has no Hindi, so Whisper takes that."""
    for letter, (language, text) in _IN_EACH_LANGUAGE.items():
        names = [name for name in KOKORO_VOICES if name[0] == letter]
        paths = [job.result().audio for job in [testbed.fleet.speak(text, voice=name) for name in names]]
        unit = "asr" if language == "hi" else "asr-parakeet"
        transcripts = [
            testbed.fleet.transcribe(path, unit=unit, language=language).result().text for path in paths
        ]
        references = [Clip(Path(path), text, language, 0) for path in paths]
        print(
            f"{letter}, {len(names)} voices: {error_rate(references, transcripts):.1f}%",
            set(transcripts),
            flush=True,
        )


def word_times(testbed: Testbed, _: Path) -> None:
    text = " ".join([*SENTENCES, "Dr. Reed paid $1.2 billion for 15 ships on 9 July 2031."])
    for voice in (VOICE, "bm_george", "en_US-ljspeech-medium", "en_US-john-medium"):
        speech = testbed.fleet.speak(text, voice=voice, words=True).result()
        aligned = all_words(testbed.fleet.align(speech.audio, text).result().segments)
        found = boundary_errors(
            [(each.word, each.start, each.end) for each in aligned], all_words(speech.segments)
        )
        print(
            f"{voice}: median {1000 * statistics.median(found):.0f} ms, mean {1000 * statistics.mean(found):.0f} ms"
        )


def main() -> None:
    measures = {each.__name__: each for each in (rate, first_audio, errors, voices, word_times)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--only", choices=measures, action="append")
    options = parser.parse_args()
    with open_testbed() as testbed:
        settings = {"units__tts_kokoro__voices_dir": str(kokoro_voices()), "residency__coload": "true"}
        worker = testbed.worker(**settings)
        for name in options.only or measures:
            measures[name](testbed, options.speech)
            print(f"The worker's peak memory so far: {testbed.peak_mebibytes(worker):.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
