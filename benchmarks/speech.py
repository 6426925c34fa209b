"""The whole fleet against Piper in this process, on the same voice and machine, and the speaker cache's three ways.

make bench-speech [ARGS="--only piper"]
"""

import argparse
import statistics
import time
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import onnxruntime
from piper import PiperVoice
from stand import Stand, stand, timed

from speechfleet.host.cpus import usable_cores
from speechfleet.host.settings_loader import load_settings
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.worker.device.speaker_cache.shared import Speakers
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.models.runtime.hub import model_file

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
#: With no numbers or abbreviations, so that both sides say the same words.
SENTENCES = [
    "The ferry left the harbour a little after dawn, with the tide against it.",
    "Nobody on deck spoke.",
    "A woman in a green coat counted the gulls, lost her place, and began again from the mast.",
    "Below, the cook was already frying onions for a soup that would not be served until noon.",
    "Would the weather hold?",
    "The captain thought so, though he had been wrong twice that month, and his brother had not let him forget it.",
    "By the time the lighthouse came into view, the children had fallen asleep on the luggage.",
    "It was a long way home, and they were in no hurry.",
]


def compare(measure: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """They take turns after one turn of warming up, and the median of the rounds' ratios counts."""
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    own, peer = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"| {measure} | {own:.0f} | {peer:.0f} | {ratio:.2f} |", flush=True)


def throughput(
    measure: str, site: Stand, voice: PiperVoice, texts: list[str], peers: list[str], lanes: int
) -> None:
    """Both sides end with WAV files on disk."""

    def ours() -> None:
        for number, job in enumerate([site.fleet.speak(text) for text in texts]):
            job.save(site.folder / f"ours-{number}.wav")

    def say(number: int, text: str) -> None:
        with wave.open(str(site.folder / f"theirs-{number}.wav"), "wb") as file:
            voice.synthesize_wav(text, file)

    def theirs() -> None:
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(say, range(len(peers)), peers))

    size = sum(map(len, peers))
    compare(f"Characters a second: {measure}", lambda: size / timed(ours), lambda: size / timed(theirs), 5)


def first_audio(measure: str, site: Stand, voice: PiperVoice, text: str) -> None:
    def ours() -> float:
        start = time.perf_counter()
        next((job := site.fleet.speak(text)).stream())
        seconds = time.perf_counter() - start
        job.result()
        return 1000 * seconds

    def theirs() -> float:
        seconds = timed(lambda: next(iter(voice.synthesize(text))).audio_int16_bytes)
        time.sleep(0.1)  # Its threads spin for a while, and would slow the other side.
        return 1000 * seconds

    compare(f"First audio, ms: {measure}", ours, theirs, 25)


def against_piper() -> None:
    _, weights = (
        model_file("rhasspy/piper-voices", VOICE + end, None, lambda *_: None) for end in (".json", "")
    )
    voice, many = PiperVoice.load(weights), SENTENCES * 3
    print("| Measure | speechfleet | Piper | Ratio |\n|---|---|---|---|")
    with stand() as site:
        site.worker(plain=False)
        throughput("one text", site, voice, [" ".join(many)], [" ".join(many)], 1)
        throughput("a job for each sentence", site, voice, many, many, 1)
        first_audio("a paragraph", site, voice, " ".join(SENTENCES[:3]))
        first_audio("four words", site, voice, SENTENCES[1])
        first_audio("one word", site, voice, "Hello.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice = replace(voice, session=onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"]))
    with stand() as site:
        for _ in range(usable_cores()):
            site.worker(plain=False, threads="1", arbiter__max_wait_seconds="1")
        throughput("the same, a worker or a thread for each core", site, voice, many, many, usable_cores())


def book_memory() -> None:
    def peak(copies: int) -> float:
        with stand() as site:
            worker = site.worker(plain=False)
            seconds = site.fleet.speak(" ".join(SENTENCES * copies), format="flac").result().duration
            size = site.peak_mebibytes(worker)
        print(f"A worker's peak memory for {seconds / 60:.0f} minutes of speech: {size:.0f} MiB", flush=True)
        return size

    print(f"Ratio: {1 / peak(8) * peak(80):.2f}")


def speaker_cache() -> None:
    from rig import media
    from rig.pocket import tiny_pocket
    from rig.units import load

    with stand() as site:
        unit = load(tiny_pocket(site.folder / "model", full_codec=True), "clone")
        reference = media.save(site.folder / "reference.wav", media.speech())
        settings = load_settings(site.folder / "speechfleet.toml")
        spec = JobSpec(task="speechfleet.speak", unit="clone", priority="normal")

        def use(speakers: Speakers) -> None:
            speakers.derive(find_speaker(site.redis, "Ann", spec), unit.identity, unit.extract)

        rounds = []
        for _ in range(9):
            seconds = site.fleet.voices.add("Ann", reference).seconds
            first, second = (Speakers(settings, site.redis, name) for name in "ab")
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
