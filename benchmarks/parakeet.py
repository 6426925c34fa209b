"""`asr-parakeet` through the whole fleet, beside its peers, in one run. For Linux.

make bench-parakeet SPEECH=/path/to/speech [ARGS="--only speed --rounds 1"]
"""

import random
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
from tokenizers import Tokenizer

from harness import throughput
from harness.corpus import (
    RATE,
    Clip,
    Transcriber,
    error_rate,
    joined,
    pcm_of,
    read_samples,
    read_set,
    repeated,
)
from harness.measuring import timed
from harness.report import describe_cpu, options_parser, print_table
from harness.testbed import Testbed, open_testbed
from peers.parakeet import onnx_asr_settings, transformers_settings
from peers.whisper import convert_for_peer, peer_settings
from rig import CACHE, media, words
from rig.parakeet import REAL, tiny_parakeet
from rig.units import load
from speechfleet.client.evaluation.scoring import normalised
from speechfleet.contract.limits import MAX_KEYWORDS
from speechfleet.worker.models.parakeet.engine import read_tokens
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.runtime.hub import model_folder

_MEASURES = ("errors", "precisions", "cuts", "speed", "turbo", "keywords", "memory")
_TURBO = "openai/whisper-large-v3-turbo"


@contextmanager
def open_fleet(**unit: str) -> Iterator[tuple[Testbed, Transcriber]]:
    """A warm fleet. The unit is loaded twice, so that the memory of converting it goes with the first child."""
    with open_testbed(units=()) as testbed:

        def ours(clips: list[Clip], language: str | None, keywords: Sequence[str] = ()) -> list[str]:
            options = {"unit": "asr-parakeet", "language": language, "keywords": keywords}
            jobs = [testbed.fleet.transcribe(clip.path, **options) for clip in clips]
            return [job.result().text for job in jobs]

        own = {f"units__asr_parakeet__{key}": value for key, value in unit.items()}
        testbed.worker(device="cpu", data_dir=str(CACHE), residency__coload="true", **own)
        silence = repeated(bytes(2 * RATE), 1, testbed.folder / "silence.wav")
        ours([silence], None)
        testbed.fleet.evict()
        ours([silence], None)
        yield testbed, ours


def errors(speech: Path, folder: Path) -> None:
    """Compare word errors. transformers can't cut a recording, so it gets the chapters as separate utterances."""
    sets = {name: read_set(speech / name) for name in ("clips", "chapters", "meetings")}
    theirs = transformers_settings(model_folder(REAL, None, lambda *_: None))["float32, a replica per core"]
    columns = [[error_rate(clips, theirs(clips, None)) for clips in sets.values()]]
    sets["chapters"] = [joined(sets["chapters"], folder / "chapters.wav")]
    for engine in ("onnxruntime", "torch"):
        with open_fleet(engine=engine) as (_, ours):
            columns.append([error_rate(clips, ours(clips, None)) for clips in sets.values()])
    rows = [[name, *(f"{each:.2f}" for each in row)] for name, *row in zip(sets, *columns, strict=True)]
    print_table(("Word errors, %", "transformers", "int8", "torch"), rows)


def precisions(speech: Path, folder: Path) -> None:
    """The torch engine's errors in the GPU's precisions. The CPU emulates FP8, in the same compiled functions."""
    sets = {name: read_set(speech / name) for name in ("clips", "chapters", "meetings")}
    ways = {
        "float32": {"precision": "float32"},
        "bfloat16": {"precision": "bfloat16"},
        "float8, compiled": {"precision": "float8", "compile": True, "awaits_compiling": True},
    }
    rows = []
    for name, settings in ways.items():
        unit = load(REAL, "parakeet", engine="torch", **settings)
        rows.append([name, *(f"{error_rate(clips, first_pass(unit, clips)):.2f}" for clips in sets.values())])
    print_table(("Word errors of the first pass, %", *sets), rows)


def first_pass(unit: Any, clips: Sequence[Clip]) -> list[str]:
    # Groups are padded as on a GPU. Otherwise most windows would be alone, and so run uncompiled.
    unit.engine._padding = 0.3
    answers = unit.run([PreparedWindow.of(read_samples(clip.path)).model_input for clip in clips])
    decode = unit.processor.vocabulary.decode
    return ["".join(decode([token.id for token in read_tokens(each)])) for each in answers]


def cuts(speech: Path, folder: Path) -> None:
    """Random cuts of 1.5 to 3 s from the middle of sentences, most with some digital silence after them."""
    rng = random.Random(1)
    sources = [clip for clip in read_set(speech / "chapters") if clip.seconds > 5]
    clips = []
    for number, source in enumerate(rng.choices(sources, k=200)):
        seconds = rng.uniform(1.5, 3)
        start = round(RATE * rng.uniform(0.5, source.seconds - seconds - 0.5))
        speech_samples = read_samples(source.path)[start:][: round(RATE * seconds)]
        samples = np.append(speech_samples, media.silence(rng.choice([0, 0.2, 0.4, 0.6])))
        clips.append(Clip(media.save(folder / f"{number}.wav", samples), source.text, "en", seconds))
    with open_fleet() as (_, ours):
        found = [words(text) for text in ours(clips, None)]
    is_right = [word in words(clip.text) for clip, own in zip(clips, found, strict=True) for word in own]
    print(f"{found.count([])} of {len(found)} cuts are empty.")
    print(f"{np.mean(is_right):.0%} of the words are in their cut's sentence.")


def speed(speech: Path, folder: Path, rounds: int) -> None:
    """Compare speed on a subset of the speech, since the slowest peer runs slower than real time."""
    weights = model_folder(REAL, None, lambda *_: None)
    clips = sorted(read_set(speech / "clips"), key=lambda clip: clip.seconds)[3::8]
    utterances = read_set(speech / "chapters")[-12:]
    long = joined(utterances, folder / "long.wav")

    def cut_for(peer: Transcriber) -> Transcriber:
        return lambda _, language: [" ".join(peer(utterances, language))]

    rows = []
    with open_fleet() as (_, ours):
        ours(clips, None)
        for name, settings in (
            ("transformers", partial(transformers_settings, weights)),
            ("onnx-asr", partial(onnx_asr_settings, weights, CACHE / "onnx-asr")),
        ):
            peers = settings()
            for peer in peers.values():
                peer(clips[:1], None)
            setting, peer = throughput.fastest(peers, clips[:6], None)
            rows.append((name, throughput.compare("clips", clips, None, ours, (setting, peer), rounds)))
            rows.append(
                (name, throughput.compare("long", [long], None, ours, (setting, cut_for(peer)), rounds))
            )
    print(
        f"{len(clips)} clips of {sum(each.seconds for each in clips):.0f} s, and a recording of {long.seconds:.0f} s\n"
    )
    print_table(("Peer", *throughput.HEADER), [[name, *each.cells()] for name, each in rows])


def turbo(speech: Path, folder: Path, rounds: int) -> None:
    """Compare both large recognisers with faster-whisper's turbo, which is slower than real time on a CPU."""
    clips = sorted(read_set(speech / "clips"), key=lambda clip: clip.seconds)[7::16]
    long = joined(read_set(speech / "chapters")[-9:], folder / "long.wav")
    peers = peer_settings(convert_for_peer(_TURBO, folder / "turbo"))
    best = throughput.fastest(
        {name: peers[name] for name in ("no timestamps", "a replica per core")}, clips[:2], "en"
    )
    rows = []
    with open_fleet() as (testbed, parakeet):

        def large(clips: list[Clip], language: str | None) -> list[str]:
            jobs = [
                testbed.fleet.transcribe(clip.path, unit="asr-large", language=language) for clip in clips
            ]
            return [job.result().text for job in jobs]

        large(clips[:1], "en")
        for work, some, peer in (("clips", clips, best), ("long", [long], ("batched", peers["batched"]))):
            found = throughput.compare_each(work, some, "en", [parakeet, large], peer, rounds)
            rows += [
                [unit, *each.cells()] for unit, each in zip(("asr-parakeet", "asr-large"), found, strict=True)
            ]
    seconds = sum(each.seconds for each in clips)
    print(f"{len(clips)} clips of {seconds:.0f} s, and a recording of {long.seconds:.0f} s\n")
    print_table(("Unit", *throughput.HEADER), rows)


def keywords(speech: Path, folder: Path, rounds: int) -> None:
    """Count errors with and without keywords. A rare word has no single Whisper token, capitalised or not."""
    whisper_tokenizer = Tokenizer.from_file(
        str(model_folder("openai/whisper-base", None, lambda *_: None) / "tokenizer.json")
    )

    def rare_in(clips: Sequence[Clip]) -> set[str]:
        reference_words = {
            word for clip in clips for word in re.findall(r"[a-z]{4,}", normalised(clip.text, "en"))
        }
        return {
            word
            for word in reference_words
            if not any(whisper_tokenizer.token_to_id(f"Ġ{each}") for each in (word, word.title()))
        }

    clips = read_set(speech / "clips") + read_set(speech / "meetings")
    rare = rare_in(clips)
    text = " ".join(clip.text.lower() for clip in clips)
    names = sorted(
        token[1:] for token in whisper_tokenizer.get_vocab() if re.fullmatch("Ġ[A-Z][a-z]{3,}", token)
    )
    absent = [
        name
        for name in names
        if name.lower() not in text and not whisper_tokenizer.token_to_id(f"Ġ{name.lower()}")
    ]
    others = random.Random(0).sample(absent, MAX_KEYWORDS - len(rare))
    lists = {
        "None": [],
        f"The {len(rare)} rare words": sorted(rare),
        "Those, and names up to 1,000": [*sorted(rare), *others],
    }
    rows = []
    with open_fleet() as (_, ours):
        runs = {
            name: partial(ours, keywords=[each.title() for each in given]) for name, given in lists.items()
        }
        times = [[timed(partial(run, clips[::8], None)) for run in runs.values()] for _ in range(rounds)]
        for column, (name, run) in enumerate(runs.items()):
            wrong = _errors_by_rarity(clips, run(clips, None), rare)
            slower = statistics.median(each[column] / each[0] for each in times)
            rows.append([name, str(wrong[True]), str(wrong[False]), f"{slower:.2f}"])
    reference_words = Counter(word in rare for clip in clips for word in normalised(clip.text, "en").split())
    print_table(
        (
            "Keywords",
            f"Errors in {reference_words[True]} rare words",
            f"In {reference_words[False]} others",
            "Time",
        ),
        rows,
    )


def _errors_by_rarity(clips: Sequence[Clip], transcripts: Sequence[str], rare: set[str]) -> Counter[bool]:
    """Count the word errors by whether the word is rare. Any insertion counts as not rare, even a keyword's."""
    references = [normalised(clip.text, "en") for clip in clips]
    found = jiwer.process_words(references, [normalised(text, "en") for text in transcripts])
    wrong: Counter[bool] = Counter()
    for reference_words, chunks in zip(found.references, found.alignments, strict=True):
        for chunk in chunks:
            if chunk.type == "insert":
                wrong[False] += chunk.hyp_end_idx - chunk.hyp_start_idx
            elif chunk.type != "equal":
                wrong.update(
                    word in rare for word in reference_words[chunk.ref_start_idx : chunk.ref_end_idx]
                )
    return wrong


def memory(speech: Path, folder: Path) -> None:
    """Compare peak memory. The real model's ten hours are mostly silence, since all speech would take too long."""
    pcm = pcm_of(joined(read_set(speech / "chapters"), folder / "chapters.wav"))
    tiny_parakeet(folder / "tiny", silent=True)
    rows = []
    for name, unit, long_pcm in (
        (
            "The real model; 13 minutes of speech in every 5 hours",
            {},
            pcm.ljust(2 * RATE * 5 * 3600, b"\0"),
        ),
        ("A tiny model; all speech", {"model": str(folder / "tiny")}, pcm),
    ):
        with open_fleet(**unit) as (testbed, ours):
            peaks = []
            for recording, seconds in ((pcm, 600), (long_pcm, 36_000)):
                ours([repeated(recording, seconds, folder / "long.wav")], "en")
                peaks.append(testbed.peak_mebibytes(testbed.workers[0]))
        rows.append([name, *(f"{each:.0f} MiB" for each in peaks), f"{peaks[1] / peaks[0]:.2f}"])
    print_table(("Peak memory of a worker", "10 minutes", "10 hours", "Ratio"), rows)


def main() -> None:
    parser = options_parser(__doc__, _MEASURES)
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        measures = {
            "errors": errors,
            "precisions": precisions,
            "cuts": cuts,
            "speed": partial(speed, rounds=options.rounds),
            "turbo": partial(turbo, rounds=options.rounds),
            "keywords": partial(keywords, rounds=options.rounds),
            "memory": memory,
        }
        for name in options.only:
            measures[name](options.speech, Path(scratch))


if __name__ == "__main__":
    main()
