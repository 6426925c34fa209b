"""Clustering the windows' local speakers into the recording's, without a similarity matrix of all phrases."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize.embedding import unit_length
from speechfleet.worker.models.diarize.segmentation import Phrase

#: Only this many are compared with each other at once. Before more come in, they are merged down to half.
_BLOCK = 1024
#: A shorter phrase's embedding is too rough to found a speaker on.
_SURE_SECONDS = 1.0
#: A speaker has this share of all speech, within these bounds.
_SPEAKER_SHARE, _SPEAKER_SECONDS = 0.005, (1.5, 15)
#: A group this short may be one odd phrase, so it must be this much less alike to count as another speaker.
_DOUBTFUL_SECONDS, _DOUBT = 4, 0.05
#: Counted for both speakers.
_OVERLAP_SECONDS = 2
#: Added to the similarity of one local speaker's phrases, and taken from that of two, or of overlapping phrases.
_KIN, _APART, _AT_ONCE = 0.03, 0.1, 0.3
#: What a second of sound under another voice counts for.
_COVERED = 0.2
_ROUNDS = 2


@dataclass(frozen=True)
class _Groups:
    """A row for each group of phrases."""

    #: The sum of their embeddings, each times its seconds.
    totals: Samples
    seconds: Samples
    #: For each pair of groups, what the segmentation says for and against their being one, times its seconds.
    bonds: Samples

    def __len__(self) -> int:
        return len(self.seconds)

    def only(self, rows: Sequence[int]) -> "_Groups":
        return _Groups(self.totals[rows], self.seconds[rows], self.bonds[np.ix_(rows, rows)])

    def sure(self, seconds: float, least: int) -> "_Groups":
        """Those with these seconds, or else the `least` longest."""
        count = max(least, int((self.seconds >= seconds).sum()))
        return self.only(sorted(np.argsort(-self.seconds, kind="stable")[:count].tolist()))


def find_speakers(
    windows: Sequence[Sequence[Phrase]], same: float, least: int, most: int, cover: int = 2
) -> Samples:
    """Each speaker's centroid. There are fewer than `least` only if the recording has too few phrases.

    Windows overlap, so each second is in about `cover` phrases.
    """
    phrases = [(at, phrase) for at, window in enumerate(windows) for phrase in window]
    bar = min(_SURE_SECONDS, *sorted((phrase.seconds for _, phrase in phrases), reverse=True)[:least])
    sure = [each for each in phrases if each[1].seconds >= bar]
    groups = _single(sure[:_BLOCK])
    for at in range(_BLOCK, len(sure), _BLOCK):
        groups = _beside(_shrink(groups), _shrink(_single(sure[at : at + _BLOCK])))
    # Two people who speak at once are two, however little one of them says.
    at_once = sum(phrase.seconds - phrase.alone for _, phrase in phrases) >= cover * _OVERLAP_SECONDS
    enough = float(np.clip(_SPEAKER_SHARE * groups.seconds.sum(), *np.multiply(cover, _SPEAKER_SECONDS)))
    found = _merge(groups, same, 1, len(groups))
    found = _merge(found, same, 1, len(found), cover * _DOUBTFUL_SECONDS).sure(enough, 1 + at_once)
    # Merge less, until enough of the groups are more than strays.
    for count in range(least, 4 * least + 1) if len(found) < least else ():
        found = _merge(groups, np.inf, count, count).sure(enough, least)
        if found.seconds.min() >= enough:
            break
    speakers = unit_length(_merge(found, np.inf, 1, most).totals)
    for _ in range(_ROUNDS if len(speakers) > 1 else 0):
        speakers = _estimated_again(windows, speakers)
    return speakers


def _estimated_again(windows: Sequence[Sequence[Phrase]], speakers: Samples) -> Samples:
    """Merging can't undo an early mistake. So, as in VBx, the phrases choose again and the centroids follow them."""
    totals = np.float32(1e-3) * speakers
    for window in windows:
        for phrase, speaker in zip(window, assign(window, speakers), strict=True):
            totals[speaker] += phrase.embedding * _weight(phrase)
    return unit_length(totals)


def assign(phrases: Sequence[Phrase], speakers: Samples) -> list[int]:
    """The speaker of each of one window's phrases. The longest choose first."""
    picks: dict[int, int] = {}
    for at in sorted(range(len(phrases)), key=lambda at: -_weight(phrases[at])):
        own = phrases[at]
        similarity = speakers @ unit_length(own.embedding)
        for speaker in set(picks.values()):
            similarity[speaker] += min(
                _bond(own, phrases[other]) for other, pick in picks.items() if pick == speaker
            )
        picks[at] = int(similarity.argmax())
    return [picks[at] for at in range(len(phrases))]


def centre(phrases: Sequence[Phrase]) -> Samples:
    return unit_length(np.sum([each.embedding * _weight(each) for each in phrases], axis=0))


def _weight(phrase: Phrase) -> float:
    return phrase.alone + _COVERED * max(0, phrase.seconds - phrase.alone)


def _bond(one: Phrase, other: Phrase) -> float:
    if one.talker == other.talker:
        return _KIN
    together = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in one.spans for b in other.spans)
    return -_APART - _AT_ONCE * min(1, together / min(1, one.seconds, other.seconds))


def _single(phrases: Sequence[tuple[int, Phrase]]) -> _Groups:
    seconds = np.array([_weight(phrase) for _, phrase in phrases], np.float32)
    bonds = np.zeros((len(phrases), len(phrases)), np.float32)
    for _, rows in itertools.groupby(range(len(phrases)), lambda row: phrases[row][0]):
        for one, other in itertools.permutations(rows, 2):
            bonds[one, other] = _bond(phrases[one][1], phrases[other][1]) * min(seconds[one], seconds[other])
    return _Groups(np.array([phrase.embedding for _, phrase in phrases]) * seconds[:, None], seconds, bonds)


def _shrink(groups: _Groups) -> _Groups:
    return _merge(groups, np.inf, 1, _BLOCK // 2)


def _beside(one: _Groups, other: _Groups) -> _Groups:
    bonds = np.pad(one.bonds, (0, len(other))) + np.pad(other.bonds, (len(one), 0))
    return _Groups(
        np.concatenate([one.totals, other.totals]), np.concatenate([one.seconds, other.seconds]), bonds
    )


def _merge(groups: _Groups, same: float, least: int, most: int, doubtful: float = 0) -> _Groups:
    """Join the most alike, while they are the same speaker or there are too many."""
    merged, alive = groups.only(range(len(groups))), np.ones(len(groups), bool)
    totals, seconds, bonds = merged.totals, merged.seconds, merged.bonds

    def compare(at: int) -> Samples:
        # Halfway between average linkage, which penalises a varied voice, and centroid linkage, whose similarity rises
        # with any group's size.
        scales = np.sqrt(seconds * np.linalg.norm(totals, axis=1)) + np.float32(1e-9)
        row: Samples = np.einsum("nd,d->n", totals, totals[at]) / (scales * scales[at])
        row += np.clip(bonds[at] / np.minimum(seconds, seconds[at]), -1, _KIN)
        row += _DOUBT * (np.minimum(seconds, seconds[at]) < doubtful)
        row[~alive] = row[at] = -np.inf
        return row

    similarity = np.array([compare(at) for at in range(len(groups))])
    for count in range(len(groups), least, -1):
        first, second = divmod(int(similarity.argmax()), len(groups))
        if similarity[first, second] < same and count <= most:
            break
        for table in (totals, seconds, bonds, bonds.T):
            table[first] += table[second]
        alive[second] = False
        similarity[second] = similarity[:, second] = -np.inf
        similarity[first] = similarity[:, first] = compare(first)
    return merged.only(np.flatnonzero(alive).tolist())
