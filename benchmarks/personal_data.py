"""Recall and false alarms of `redact` on names, addresses, birth dates and secrets in spoken calls, beside Presidio.

make bench-personal-data [ARGS="--presidio /path/to/its/bin/python --unit asr-fast --script fitted"]
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.report import describe_cpu, print_table
from harness.scripted_calls import Line, Mark, as_transcript, read_scripts, record_call
from rig import units
from speechfleet.client import Fleet
from speechfleet.contract.kinds import BUILT_IN_UNITS
from speechfleet.contract.requests import RedactRequest
from speechfleet.contract.results import Transcript, Word
from speechfleet.worker.models.pii.transcript_part import TranscriptPart

KINDS = ["name", "address", "birth_date", "secret"]
#: These words give nothing away when they are left between the labels of a date or an address.
_EMPTY_WORDS = {"the", "of", "in", "and", "a", "uh", "um"}


def words_of(transcript: Transcript) -> list[Word]:
    return [word for segment in transcript.segments for word in segment.words]


def within(words: list[Word], span: Line | Mark) -> list[Word]:
    return [each for each in words if span.start <= (each.start + each.end) / 2 < span.end]


def leaked_words(words: list[Word], line: Line, mark: Mark) -> set[str]:
    """The words that are left at a mark's time, apart from the line's own harmless words."""
    left = " ".join(each.word for each in within(words, mark) if "[" not in each.word)
    return (
        set(re.findall(r"\w+", left.lower()))
        - set(re.findall(r"\w+", line.harmless_text.lower()))
        - _EMPTY_WORDS
    )


def score(calls: list[list[Line]], transcripts: list[list[Word]], *, verbose: bool) -> list[str]:
    """The share of each kind that is removed whole, and then that of the harmless lines with a label."""
    totals, hits = Counter(), Counter()
    for lines, words in zip(calls, transcripts, strict=True):
        for line in lines:
            shown = " ".join(each.word for each in within(words, line))
            verdicts = [(mark.kind, not leaked_words(words, line, mark)) for mark in line.marks]
            for kind, is_hit in verdicts or [("harmless", "[" in shown)]:
                totals[kind] += 1
                hits[kind] += is_hit
                if verbose and is_hit == (kind == "harmless"):
                    print(f"  {kind}: {[each.text for each in line.marks]} -> {shown}")
    return [
        f"{hits[kind]} of {totals[kind]} ({hits[kind] / totals[kind]:.1%})" for kind in (*KINDS, "harmless")
    ]


def with_presidio(python: str, transcripts: list[list[Word]]) -> tuple[list[list[Word]], float]:
    """The transcripts with a label for each word that Presidio touches, and its CPU seconds."""
    texts = [" ".join(each.word for each in words) for words in transcripts]
    command = [python, "-P", Path(__file__).parent / "peers/presidio.py"]
    reply = json.loads(subprocess.check_output(command, input=json.dumps(texts), text=True))
    redacted = []
    for words, spans in zip(transcripts, reply["spans"], strict=True):
        redacted.append([])
        start = 0
        for word in words:
            end = start + len(word.word)
            is_found = any(first < end and last > start for first, last in spans)
            redacted[-1].append(word.model_copy(update={"word": "[FOUND]"}) if is_found else word)
            start = end + 1
    return redacted, reply["cpu_seconds"]


def redact_scripts(transcripts: list[Transcript]) -> tuple[list[list[Word]], float]:
    """Redact each on one core, with no fleet. Returns their words, and the CPU seconds."""
    unit = units.load(BUILT_IN_UNITS["pii"]["model"], "pii")
    torch.set_num_threads(1)
    request = RedactRequest(redact=KINDS)
    began = time.process_time()
    redacted = []
    for transcript in transcripts:
        job = units.Work(request, lambda _, transcript=transcript: TranscriptPart(transcript))
        redacted.append(words_of(units.run(unit, job)[job]))
    return redacted, time.process_time() - began


def written_rows(scripts: list[list[str]], options: argparse.Namespace) -> Iterator[list[str]]:
    transcripts, calls = zip(*map(as_transcript, scripts), strict=True)
    plain = list(map(words_of, transcripts))
    ours, seconds = redact_scripts(transcripts)
    thousands = sum(map(len, plain)) / 1000
    print(f"CPU seconds for 1,000 words on {describe_cpu()}: {seconds / thousands:.2f}")
    yield ["The script", "speechfleet", *score(calls, ours, verbose=options.verbose)]
    if options.presidio:
        theirs, seconds = with_presidio(options.presidio, plain)
        print(f"Presidio's: {seconds / thousands:.2f}")
        yield ["The script", "Presidio", *score(calls, theirs, verbose=False)]


def spoken_rows(scripts: list[list[str]], options: argparse.Namespace) -> Iterator[list[str]]:
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as scratch, Fleet() as fleet:
        paths = [Path(scratch, f"{at}.wav") for at in range(len(scripts))]
        calls = [record_call(fleet, script, path, rng) for script, path in zip(scripts, paths, strict=True)]

        def transcribe(unit: str, **fields: object) -> list[list[Word]]:
            jobs = [fleet.transcribe(path, unit=unit, language="en", words=True, **fields) for path in paths]
            return [words_of(job.result()) for job in jobs]

        for unit in options.unit:
            yield [
                unit,
                "speechfleet",
                *score(calls, transcribe(unit, redact=KINDS), verbose=options.verbose),
            ]
            if options.presidio:
                theirs, _ = with_presidio(options.presidio, transcribe(unit))
                yield [unit, "Presidio", *score(calls, theirs, verbose=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--script", choices=["unseen", "fitted"], default="unseen")
    parser.add_argument("--unit", nargs="*", default=["asr", "asr-parakeet"])
    parser.add_argument("--presidio", help="The Python of an environment with Presidio and en_core_web_lg")
    parser.add_argument("--verbose", action="store_true", help="Print each miss and false alarm")
    options = parser.parse_args()
    os.environ |= {"SPEECHFLEET_DEVICE": "cpu"}
    scripts = read_scripts(options.script)
    rows = [*written_rows(scripts, options), *(spoken_rows(scripts, options) if options.unit else ())]
    print_table(["Text from", "Redactor", *KINDS, "Harmless lines with a label"], rows)


if __name__ == "__main__":
    main()
