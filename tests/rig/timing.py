"""Compares a result's word times with labelled ones."""

import csv
import difflib

from rig import words


def timed_clips(speech):
    """The labelled words of each clip's file, as `(word, start, end)`."""
    found = {}
    with (speech / "clips" / "words.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            found.setdefault(speech / "clips" / row["file"], []).append(
                (row["word"], float(row["start"]), float(row["end"]))
            )
    return found


def all_words(segments):
    return [word for segment in segments for word in segment.words]


def boundary_errors(truth, found):
    """The absolute errors in seconds of the start and the end of each word that is in both lists."""
    texts = [["".join(words(each[0])) for each in truth], ["".join(words(each.word)) for each in found]]
    blocks = difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
    errors = []
    for in_truth, in_found, size in blocks:
        for at in range(size):
            _, start, end = truth[in_truth + at]
            word = found[in_found + at]
            errors += [abs(word.start - start), abs(word.end - end)]
    return errors


def is_in_order(found, duration):
    times = [0, *(time for word in found for time in (word.start, word.end)), duration]
    return times == sorted(times)
