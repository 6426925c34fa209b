"""The whole fleet against Piper in this process, a book's memory, and the speaker cache's hits and misses.

make bench-speech [ARGS="--only piper"]
"""

import argparse
import statistics
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import onnxruntime
from piper import PiperVoice

from harness.measuring import timed
from harness.synthesis import SENTENCES, compare, first_audio_ms
from harness.testbed import Testbed, open_testbed
from speechfleet.host.cpus import usable_cores
from speechfleet.host.settings_loader import load_settings
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.worker.device.speaker_cache.shared import FleetSpeakerCache
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.models.runtime.hub import model_file

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def throughput(
    measure: str, testbed: Testbed, voice: PiperVoice, texts: list[str], peer_texts: list[str], threads: int
) -> None:
    """Compare characters a second. Both sides end with WAV files on disk."""

    def ours() -> None:
        for number, job in enumerate([testbed.fleet.speak(text) for text in texts]):
            job.save(testbed.folder / f"ours-{number}.wav")

    def synthesise(number: int, text: str) -> None:
        with wave.open(str(testbed.folder / f"theirs-{number}.wav"), "wb") as file:
            voice.synthesize_wav(text, file)

    def theirs() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(synthesise, range(len(peer_texts)), peer_texts))

    size = sum(map(len, peer_texts))
    compare(f"Characters a second: {measure}", lambda: size / timed(ours), lambda: size / timed(theirs), 5)


def first_audio(measure: str, testbed: Testbed, voice: PiperVoice, text: str) -> None:
    def theirs() -> float:
        seconds = timed(lambda: next(iter(voice.synthesize(text))).audio_int16_bytes)
        time.sleep(0.1)  # ONNX Runtime's threads spin for a while after a run, and would slow the fleet.
        return 1000 * seconds

    compare(f"First audio, ms: {measure}", partial(first_audio_ms, testbed.fleet, text), theirs, 25)


def against_piper() -> None:
    model_file("rhasspy/piper-voices", f"{VOICE}.json", None, lambda *_: None)  # Piper needs both files.
    weights = model_file("rhasspy/piper-voices", VOICE, None, lambda *_: None)
    voice = PiperVoice.load(weights)
    many = SENTENCES * 3
    print("| Measure | speechfleet | Piper | Ratio |\n|---|---|---|---|")
    with open_testbed() as testbed:
        testbed.worker()
        throughput("one text", testbed, voice, [" ".join(many)], [" ".join(many)], 1)
        throughput("a job for each sentence", testbed, voice, many, many, 1)
        first_audio("a paragraph", testbed, voice, " ".join(SENTENCES[:3]))
        first_audio("four words", testbed, voice, SENTENCES[1])
        first_audio("one word", testbed, voice, "Hello.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice = replace(voice, session=onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"]))
    with open_testbed() as testbed:
        for _ in range(usable_cores()):
            testbed.worker(threads="1", arbiter__max_wait_seconds="1")
        throughput("the same, a worker or a thread for each core", testbed, voice, many, many, usable_cores())


def book_memory() -> None:
    def peak(copies: int) -> float:
        with open_testbed() as testbed:
            worker = testbed.worker()
            seconds = testbed.fleet.speak(" ".join(SENTENCES * copies), format="flac").result().duration
            size = testbed.peak_mebibytes(worker)
        print(f"A worker's peak memory for {seconds / 60:.0f} minutes of speech: {size:.0f} MiB", flush=True)
        return size

    short, long = peak(8), peak(80)
    print(f"Ratio: {long / short:.2f}")


def speaker_cache() -> None:
    from rig import media
    from rig.pocket import tiny_pocket
    from rig.units import load

    with open_testbed() as testbed:
        unit = load(tiny_pocket(testbed.folder / "model", full_codec=True), "clone")
        reference = media.save(testbed.folder / "reference.wav", media.speech())
        settings = load_settings(testbed.folder / "speechfleet.toml")
        spec = JobSpec(task="speechfleet.speak", unit="clone", priority="normal")

        def use(speakers: FleetSpeakerCache) -> None:
            speakers.derive(find_speaker(testbed.redis, "Ann", spec), unit.identity, unit.extract)

        rounds = []
        for _ in range(9):
            seconds = testbed.fleet.voices.add("Ann", reference).seconds
            first, second = (FleetSpeakerCache(settings, testbed.redis, name) for name in "ab")
            rounds.append([timed(partial(use, each)) for each in (first, second, second)])
    cold, *hits = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"A reference of {seconds:.1f} s. Cold extraction: {cold:.0f} ms.")
    for name, each in zip(("Fleet", "Local"), hits, strict=True):
        print(f"{name} hit: {each:.2f} ms, {cold / each:.0f} times as fast.")


def main() -> None:
    measures = {"piper": against_piper, "memory": book_memory, "cache": speaker_cache}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=measures)
    only = parser.parse_args().only
    for name, measure in measures.items():
        if only in (None, name):
            measure()


if __name__ == "__main__":
    main()
