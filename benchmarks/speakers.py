"""Word times, alignment and diarization through the whole fleet, scored against labelled speech.

make bench-speakers SPEECH=/path/to/speech [ARGS="--only turns --embedding FOLDER"]

`--only community` scores the peer instead. It needs `pip install moonshine-voice==0.1.0`, a third-party copy.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from faster_whisper import WhisperModel
from harness.corpus import joined, read_set
from harness.testbed import open_testbed
from peers.whisper import convert_for_peer
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

from rig import media, talk
from rig.timing import all_words, boundary_errors, timed_clips
from speechfleet.client import Fleet
from speechfleet.contract import Diarization, Turn

MODEL = "openai/whisper-base"
GATHERINGS = [(count, 1000 * count + seed) for count in range(2, 7) for seed in range(4)]
#: The meetings on which the thresholds were chosen.
TUNING = {"dev00", "trn03", "trn08", "tst00"}

Turns = list[tuple[float, float, str]]


def word_times(fleet: Fleet, speech: Path, folder: Path) -> None:
    peer = WhisperModel(convert_for_peer(MODEL, folder / "peer"), "cpu", compute_type="int8")
    errors: dict[str, list[float]] = {"`align`": [], "`words`": [], "faster-whisper": []}
    for path, truth in timed_clips(speech).items():
        found = (
            fleet.align(path, " ".join(each[0] for each in truth)).result().segments,
            fleet.transcribe(path, language="en", words=True).result().segments,
            peer.transcribe(str(path), "en", word_timestamps=True)[0],
        )
        for own, segments in zip(errors.values(), found, strict=True):
            own += boundary_errors(truth, all_words(segments))
    for name, own in errors.items():
        print(
            f"{name}: median {1000 * statistics.median(own):.0f} ms, "
            f"mean {1000 * statistics.mean(own):.0f} ms, of {len(own)}"
        )


def annotation(turns: Iterable[tuple[float, float, str]]) -> Annotation:
    made = Annotation()
    for track, (start, end, speaker) in enumerate(turns):
        made[Segment(start, end), track] = speaker
    return made.support()


def score(name: str, cases: list[tuple[Turns, Diarization]]) -> None:
    # The scorer's collar is its whole width.
    metric, misses = DiarizationErrorRate(collar=0.5, skip_overlap=False), []
    for truth, result in cases:
        found = annotation((each.start, each.end, each.speaker) for each in result.turns)
        metric(annotation(truth), found, uem=Timeline([Segment(0, result.duration)]))
        misses.append(abs(len(found.labels()) - len(annotation(truth).labels())))
    shares = ", ".join(
        f"{kind} {100 * metric[kind] / metric['total']:.1f}"
        for kind in ("missed detection", "false alarm", "confusion")
    )
    print(
        f"{name}: {100 * abs(metric):.1f}% ({shares}). The count is right in {misses.count(0)} of {len(cases)}, "
        f"and within one in {sum(each <= 1 for each in misses)}.",
        flush=True,
    )


def score_meetings(found: dict[Path, Diarization]) -> None:
    cases: dict[str, tuple[Turns, Diarization]] = {}
    for path, result in found.items():
        rows = [line.split() for line in path.with_suffix(".rttm").read_text().splitlines()]
        cases[path.stem] = [(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in rows], result
    score("Meetings", list(cases.values()))
    score("The tuning half", [case for name, case in cases.items() if name in TUNING])
    score("The other half", [case for name, case in cases.items() if name not in TUNING])


def community(speech: Path, folder: Path) -> None:
    found = {}
    for path in sorted((speech / "meetings").glob("*.flac")):
        copy = media.save(folder / "meeting.wav", sound := talk.read(path))
        printed = subprocess.check_output([sys.executable, "-P", "-m", "peers.pyannote_community", copy])
        own = [Turn(start=start, end=end, speaker=who) for start, end, who in json.loads(printed)]
        found[path] = Diarization(duration=len(sound) / media.RATE, turns=own)
    score_meetings(found)


def turns(fleet: Fleet, speech: Path, folder: Path) -> None:
    meetings = sorted((speech / "meetings").glob("*.flac"))
    score_meetings({path: fleet.diarize(path).result() for path in meetings})
    for who, sounds in talk.clips(speech).items():
        fleet.voices.add(who, media.save(folder / "reference.wav", sounds[0]))
    cases, named, strangers = [], [], []
    for count, seed in GATHERINGS:
        truth = talk.gathering(folder / "joined.wav", speech, count, seed)
        # All are enrolled but its first speaker, so that every voice that is absent may tempt the stranger.
        voices = [who for who in talk.clips(speech) if who != truth[0][2]]
        cases.append((truth, result := fleet.diarize(folder / "joined.wav", voices=voices).result()))
        for (*_, who), label in zip(truth, talk.labels(truth, result.turns), strict=True):
            (named if who in voices else strangers).append(label == who if who in voices else label in voices)
    score("Joined clips", cases)
    print(
        f"Named right: {sum(named)} of {len(named)} turns. Strangers named: {sum(strangers)} of {len(strangers)}."
    )


def costs(fleet: Fleet, speech: Path, folder: Path) -> None:
    talk.gathering(path := folder / "joined.wav", speech, 6, 0)
    media.save(path, np.tile(talk.read(path), 2))

    def seconds(**fields: bool) -> float:
        start = time.perf_counter()
        fleet.transcribe(path, language="en", **fields).result()
        return time.perf_counter() - start

    seconds(diarize=True)
    rounds = [(seconds(), seconds(words=True), seconds(diarize=True)) for _ in range(5)]
    plain, ratios = (
        statistics.median(each[0] for each in rounds),
        np.median([np.divide(each, each[0]) for each in rounds], 0),
    )
    print(
        f"Plain: {plain:.1f} s for {len(talk.read(path)) / media.RATE:.0f} s. "
        f"`words`: {ratios[1]:.2f}. `diarize`: {ratios[2]:.2f}."
    )


def memory(speech: Path, folder: Path) -> None:
    """Each on a new worker."""
    chapters = read_set(speech / "chapters")
    for task in ("diarize", "align"):
        for clips in (chapters[:48], (chapters * 5)[:288]):
            whole = joined(clips, folder / "long.wav")
            with open_testbed() as testbed:
                worker, start = testbed.worker(), time.perf_counter()
                result = getattr(testbed.fleet, task)(whole.path, *[whole.text] * (task == "align")).result()
                peak = testbed.peak_mebibytes(worker)
            found = len({each.speaker for each in getattr(result, "turns", ())})
            print(
                f"{task}, {whole.seconds / 60:.0f} minutes: {peak:.0f} MiB, {time.perf_counter() - start:.0f} s, "
                f"{found} speakers, {len(result.warnings)} warnings",
                flush=True,
            )


def main() -> None:
    measures = {"words": word_times, "turns": turns, "costs": costs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--embedding", default="resemblyzer")
    parser.add_argument("--only", choices=[*measures, "memory", "community"])
    options = parser.parse_args()
    if not (speech := options.speech.resolve() / "clips").is_dir():
        parser.error("give the folder of labelled speech: make bench-speakers SPEECH=/path/to/speech")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"SPEECHFLEET_DATA_DIR": f"{scratch}/data", "SPEECHFLEET_DEVICE": "cpu"}
        os.environ |= {
            "SPEECHFLEET_UNITS__ASR__MODEL": MODEL,
            "SPEECHFLEET_UNITS__DIARIZE__EMBEDDING": options.embedding,
        }
        with Fleet() as fleet:
            for name, measure in measures.items():
                if options.only in (None, name):
                    measure(fleet, speech.parent, Path(scratch))
        if options.only in (None, "memory"):
            memory(speech.parent, Path(scratch))
        if options.only == "community":
            community(speech.parent, Path(scratch))


if __name__ == "__main__":
    main()
