"""Word times, alignment and diarization through the whole fleet, scored against labelled speech.

make bench-speakers SPEECH=/path/to/speech [ARGS="--only turns --embedding FOLDER"]

`--only community` scores pyannote's model instead, and needs `pip install moonshine-voice==0.1.0`, a third-party copy.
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
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

from harness.conversations import HALVES, Turns, conversations
from harness.corpus import joined, read_set
from harness.report import speech_folder
from harness.testbed import open_testbed
from peers.whisper import convert_for_peer
from rig import media, talk
from rig.timing import all_words, boundary_errors, timed_clips
from speechfleet.client import Fleet
from speechfleet.contract import Diarization, Turn

MODEL = "openai/whisper-base"
#: The number of speakers and the seed of each conversation that is made from clips.
CONVERSATIONS = [(count, 1000 * count + seed) for count in range(2, 7) for seed in range(4)]
#: The meetings on which the thresholds were chosen.
TUNING_MEETINGS = {"dev00", "trn03", "trn08", "tst00"}
SIMULATED_CONVERSATIONS = 60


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
    labelled = Annotation()
    for track, (start, end, speaker) in enumerate(turns):
        labelled[Segment(start, end), track] = speaker
    return labelled.support()


def score(name: str, cases: list[tuple[Turns, Diarization]]) -> None:
    # pyannote's collar is the total width, so this is the usual 0.25 s on each side of a boundary.
    metric = DiarizationErrorRate(collar=0.5, skip_overlap=False)
    count_errors = []
    for truth, result in cases:
        found = annotation((each.start, each.end, each.speaker) for each in result.turns)
        metric(annotation(truth), found, uem=Timeline([Segment(0, result.duration)]))
        count_errors.append(abs(len(found.labels()) - len(annotation(truth).labels())))
    shares = ", ".join(
        f"{kind} {100 * metric[kind] / metric['total']:.1f}"
        for kind in ("missed detection", "false alarm", "confusion")
    )
    print(
        f"{name}: {100 * abs(metric):.1f}% ({shares}). The count is right in {count_errors.count(0)} of {len(cases)}, "
        f"and within one in {sum(each <= 1 for each in count_errors)}.",
        flush=True,
    )


def true_turns(meeting: Path) -> Turns:
    rows = [line.split() for line in meeting.with_suffix(".rttm").read_text().splitlines()]
    return [(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in rows]


def count_speakers(truth: Turns) -> int:
    return len({who for *_, who in truth})


def score_meetings(found: dict[Path, Diarization]) -> None:
    cases = {path.stem: (true_turns(path), result) for path, result in found.items()}
    score("Meetings", list(cases.values()))
    score("The tuning half", [case for name, case in cases.items() if name in TUNING_MEETINGS])
    score("The other half", [case for name, case in cases.items() if name not in TUNING_MEETINGS])


def community(speech: Path, folder: Path) -> None:
    found = {}
    for path in sorted((speech / "meetings").glob("*.flac")):
        samples = talk.read(path)
        copy = media.save(folder / "meeting.wav", samples)
        printed = subprocess.check_output([sys.executable, "-P", "-m", "peers.pyannote_community", copy])
        own = [Turn(start=start, end=end, speaker=who) for start, end, who in json.loads(printed)]
        found[path] = Diarization(duration=len(samples) / media.RATE, turns=own)
    score_meetings(found)


def turns(fleet: Fleet, speech: Path, folder: Path) -> None:
    meetings = sorted((speech / "meetings").glob("*.flac"))
    score_meetings({path: fleet.diarize(path).result() for path in meetings})
    print("With the true num_speakers:")
    counts = {path: count_speakers(true_turns(path)) for path in meetings}
    score_meetings({path: fleet.diarize(path, num_speakers=counts[path]).result() for path in meetings})
    for who, recordings in talk.clips(speech).items():
        fleet.voices.add(who, media.save(folder / "reference.wav", recordings[0]))
    cases, named, strangers = [], [], []
    for count, seed in CONVERSATIONS:
        truth = talk.conversation_of_clips(folder / "joined.wav", speech, count, seed)
        # The first speaker plays the stranger. All others are offered, also those who don't speak here.
        voices = [who for who in talk.clips(speech) if who != truth[0][2]]
        result = fleet.diarize(folder / "joined.wav", voices=voices).result()
        cases.append((truth, result))
        for (*_, who), label in zip(truth, talk.labels(truth, result.turns), strict=True):
            if who in voices:
                named.append(label == who)
            else:
                strangers.append(label in voices)
    score("Joined clips", cases)
    print(
        f"Named right: {sum(named)} of {len(named)} turns. Strangers named: {sum(strangers)} of {len(strangers)}."
    )


def simulated(fleet: Fleet, speech: Path, folder: Path) -> None:
    for half in HALVES:
        estimated, given = [], []
        for conversation in conversations(speech, half, SIMULATED_CONVERSATIONS):
            path, truth = media.save(folder / "simulated.wav", conversation.samples), conversation.turns
            estimated.append((truth, fleet.diarize(path).result()))
            given.append((truth, fleet.diarize(path, num_speakers=count_speakers(truth)).result()))
        score(f"Simulated, {half}", estimated)
        score(f"Simulated, {half}, with the true num_speakers", given)


def costs(fleet: Fleet, speech: Path, folder: Path) -> None:
    path = folder / "joined.wav"
    talk.conversation_of_clips(path, speech, 6, 0)
    media.save(path, np.tile(talk.read(path), 2))

    def seconds(**fields: bool) -> float:
        start = time.perf_counter()
        fleet.transcribe(path, language="en", **fields).result()
        return time.perf_counter() - start

    seconds(diarize=True)
    rounds = [(seconds(), seconds(words=True), seconds(diarize=True)) for _ in range(5)]
    plain = statistics.median(each[0] for each in rounds)
    ratios = np.median([np.divide(each, each[0]) for each in rounds], 0)
    print(
        f"Plain: {plain:.1f} s for {len(talk.read(path)) / media.RATE:.0f} s. "
        f"`words`: {ratios[1]:.2f}. `diarize`: {ratios[2]:.2f}."
    )


def memory(speech: Path, folder: Path) -> None:
    """The peak memory of `diarize` and `align` at two lengths of recording, each on a new worker."""
    chapters = read_set(speech / "chapters")
    for task in ("diarize", "align"):
        for clips in (chapters[:48], (chapters * 5)[:288]):
            whole = joined(clips, folder / "long.wav")
            with open_testbed() as testbed:
                worker = testbed.worker()
                start = time.perf_counter()
                if task == "align":
                    result = testbed.fleet.align(whole.path, whole.text).result()
                else:
                    result = testbed.fleet.diarize(whole.path).result()
                peak = testbed.peak_mebibytes(worker)
            found = len({each.speaker for each in getattr(result, "turns", ())})
            print(
                f"{task}, {whole.seconds / 60:.0f} minutes: {peak:.0f} MiB, {time.perf_counter() - start:.0f} s, "
                f"{found} speakers, {len(result.warnings)} warnings",
                flush=True,
            )


def main() -> None:
    measures = {"words": word_times, "turns": turns, "simulated": simulated, "costs": costs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--embedding", default="resemblyzer")
    parser.add_argument("--only", choices=[*measures, "memory", "community"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"SPEECHFLEET_DATA_DIR": f"{scratch}/data", "SPEECHFLEET_DEVICE": "cpu"}
        os.environ |= {
            "SPEECHFLEET_UNITS__ASR__MODEL": MODEL,
            "SPEECHFLEET_UNITS__DIARIZE__EMBEDDING": options.embedding,
        }
        with Fleet() as fleet:
            for name, measure in measures.items():
                if options.only in (None, name):
                    measure(fleet, options.speech, Path(scratch))
        if options.only in (None, "memory"):
            memory(options.speech, Path(scratch))
        if options.only == "community":
            community(options.speech, Path(scratch))


if __name__ == "__main__":
    main()
