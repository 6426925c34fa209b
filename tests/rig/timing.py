"""Comparing word times with the labelled ones."""

import csv
import difflib

from rig import words


def timed_clips(speech):
    """Each file's words, as `(word, start, end)`."""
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
    """In seconds, for both ends of each word that the two have in common."""
    texts = [["".join(words(each[0])) for each in truth], ["".join(words(each.word)) for each in found]]
    blocks = difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
    pairs = [(truth[one + at], found[other + at]) for one, other, size in blocks for at in range(size)]
    return [abs(error) for (_, start, end), word in pairs for error in (word.start - start, word.end - end)]


def is_in_order(found, duration):
    times = [0, *(time for word in found for time in (word.start, word.end)), duration]
    return times == sorted(times)
