"""Clustering each window's local speakers into the recording's speakers, in bounded memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize.embedding import unit_length
from speechfleet.worker.models.diarize.phrases import SpeakerPhrase

#: The max size of the similarity matrix. Clusters are merged down to half this many before more phrases are added.
_MAX_CLUSTERS = 1024
#: A shorter phrase's embedding is too noisy to start a cluster.
_MIN_PHRASE_SECONDS = 1.0
#: A cluster counts as a speaker only if it has this share of all speech. The seconds that this comes to are clamped to
#: the range below.
_MIN_SPEAKER_SHARE = 0.005
_MIN_SPEAKER_SECONDS_RANGE = (1.5, 15)
#: A cluster this short may be one odd phrase, so it gets a bonus to its similarity, and merges more readily.
_SHORT_CLUSTER_SECONDS = 4
_SHORT_CLUSTER_BONUS = 0.05
#: A recording with this much overlapped speech, summed over both speakers, gets at least two speakers.
_MIN_OVERLAP_SECONDS = 2
#: Added to the similarity of two phrases in a window if the segmentation model gave them the same local speaker.
_SAME_LOCAL_BONUS = 0.03
#: Subtracted from the similarity of two phrases in a window if the segmentation model gave them different local
#: speakers. Up to `_OVERLAP_PENALTY` more is subtracted if the phrases overlap in time.
_OTHER_LOCAL_PENALTY = 0.03
_OVERLAP_PENALTY = 0.3
#: The weight of a second of overlapped speech in a centroid, where a second of clean speech weighs one.
_OVERLAPPED_WEIGHT = 0.1
#: How many times the phrases are reassigned and the centroids recomputed after clustering.
_REFINEMENTS = 2


@dataclass(frozen=True)
class _Clusters:
    """Clusters of phrases, with a row of each array for each cluster."""

    #: The sum of a cluster's embeddings, weighted by their seconds.
    totals: Samples
    seconds: Samples
    #: For each pair of clusters, the segmentation model's evidence that they are one speaker, weighted by seconds.
    priors: Samples

    def __len__(self) -> int:
        return len(self.seconds)

    def only(self, rows: Sequence[int]) -> "_Clusters":
        return _Clusters(self.totals[rows], self.seconds[rows], self.priors[np.ix_(rows, rows)])

    def longest(self, min_seconds: float, min_count: int) -> "_Clusters":
        """The clusters with at least `min_seconds` of speech, or the `min_count` longest if that gives more."""
        count = max(min_count, int((self.seconds >= min_seconds).sum()))
        return self.only(sorted(np.argsort(-self.seconds, kind="stable")[:count].tolist()))


def find_speakers(
    windows: Sequence[Sequence[SpeakerPhrase]],
    threshold: float,
    min_count: int,
    max_count: int,
    coverage: int = 2,
) -> Samples:
    """The speakers' centroids. There are fewer than `min_count` only if the recording has too few phrases.

    Clusters merge if their similarity is at least `threshold`. `coverage` is how many windows cover each second.
    """
    phrases = [(at, phrase) for at, window in enumerate(windows) for phrase in window]
    min_seconds = min(
        _MIN_PHRASE_SECONDS, *sorted((phrase.seconds for _, phrase in phrases), reverse=True)[:min_count]
    )
    reliable = [each for each in phrases if each[1].seconds >= min_seconds]
    clusters = _singletons(reliable[:_MAX_CLUSTERS])
    for at in range(_MAX_CLUSTERS, len(reliable), _MAX_CLUSTERS):
        clusters = _concatenate(_shrink(clusters), _shrink(_singletons(reliable[at : at + _MAX_CLUSTERS])))
    # Overlapped speech means two speakers, however little one of them says.
    has_overlap = (
        sum(phrase.seconds - phrase.alone for _, phrase in phrases) >= coverage * _MIN_OVERLAP_SECONDS
    )
    enough = float(
        np.clip(
            _MIN_SPEAKER_SHARE * clusters.seconds.sum(), *np.multiply(coverage, _MIN_SPEAKER_SECONDS_RANGE)
        )
    )
    found = _merge(clusters, threshold, 1, len(clusters))
    found = _merge(found, threshold, 1, len(found), coverage * _SHORT_CLUSTER_SECONDS)
    found = found.longest(enough, 2 if has_overlap else 1)
    if len(found) < min_count:
        found = _with_like_voices_parted(found, clusters, enough, min_count)
    speakers = unit_length(_merge(found, np.inf, 1, max_count).totals)
    if len(speakers) > 1:
        for _ in range(_REFINEMENTS):
            speakers = _refine(windows, speakers)
    return _with_quiet_speakers(speakers, [phrase for _, phrase in phrases], min_count)


def _with_like_voices_parted(
    found: _Clusters, phrases: _Clusters, min_seconds: float, count: int
) -> _Clusters:
    """Cluster more finely, up to `count` speakers, as far as the segmentation model agrees that they differ.

    Embeddings alone would also part one speaker's loud and quiet phrases.
    """
    for finer_count in range(4 * count, len(found), -1):
        phrases = _merge(phrases, np.inf, finer_count, finer_count)
        finer = phrases.longest(min_seconds, 1)
        are_different = (finer.priors[np.triu_indices(len(finer), 1)] < 0).all()
        if len(found) < len(finer) <= count and are_different:
            return finer
    return found


def _with_quiet_speakers(speakers: Samples, phrases: Sequence[SpeakerPhrase], count: int) -> Samples:
    """Make up the count with the phrases that are least like any speaker.

    A speaker who wasn't found has said little. Clustering into more groups would instead split whoever says most.
    """
    embeddings = unit_length(np.array([phrase.embedding for phrase in phrases]))
    for _ in range(min(count, len(phrases)) - len(speakers)):
        outlier = phrases[(embeddings @ speakers.T).max(axis=1).argmin()]
        # Overlapping windows each have a copy of the phrase, and the speaker needs their votes too.
        copies = [
            each for each in phrases if 2 * _overlap(outlier, each) > max(outlier.seconds, each.seconds)
        ]
        speakers = np.vstack([speakers, centroid(copies)])
    return speakers


def _refine(windows: Sequence[Sequence[SpeakerPhrase]], speakers: Samples) -> Samples:
    """Reassign all phrases and recompute the centroids, as VBx does, since merging can't undo an early mistake."""
    totals = np.float32(1e-3) * speakers
    for window in windows:
        for phrase, speaker in zip(window, assign(window, speakers), strict=True):
            totals[speaker] += phrase.embedding * _weight(phrase)
    return unit_length(totals)


def assign(phrases: Sequence[SpeakerPhrase], speakers: Samples) -> list[int]:
    """The index of the speaker of each phrase in one window. The longest phrases are assigned first."""
    if not phrases:
        return []
    similarities = unit_length(np.array([phrase.embedding for phrase in phrases])) @ speakers.T
    picks: dict[int, int] = {}
    for at in sorted(range(len(phrases)), key=lambda at: -_weight(phrases[at])):
        priors: dict[int, float] = {}
        for other, speaker in picks.items():
            priors[speaker] = min(priors.get(speaker, np.inf), _prior(phrases[at], phrases[other]))
        for speaker, prior in priors.items():
            similarities[at, speaker] += prior
        picks[at] = int(similarities[at].argmax())
    return [picks[at] for at in range(len(phrases))]


def centroid(phrases: Sequence[SpeakerPhrase]) -> Samples:
    return unit_length(np.sum([each.embedding * _weight(each) for each in phrases], axis=0))


def _weight(phrase: SpeakerPhrase) -> float:
    return phrase.alone + _OVERLAPPED_WEIGHT * max(0, phrase.seconds - phrase.alone)


def _prior(one: SpeakerPhrase, other: SpeakerPhrase) -> float:
    """What to add to the similarity of two phrases of one window, going by the segmentation model."""
    if one.talker == other.talker:
        return _SAME_LOCAL_BONUS
    overlap = _overlap(one, other)
    return -_OTHER_LOCAL_PENALTY - _OVERLAP_PENALTY * min(1, overlap / min(1, one.seconds, other.seconds))


def _overlap(one: SpeakerPhrase, other: SpeakerPhrase) -> float:
    return sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in one.spans for b in other.spans)


def _singletons(phrases: Sequence[tuple[int, SpeakerPhrase]]) -> _Clusters:
    seconds = np.array([_weight(phrase) for _, phrase in phrases], np.float32)
    priors = np.zeros((len(phrases), len(phrases)), np.float32)
    for _, rows in itertools.groupby(range(len(phrases)), lambda row: phrases[row][0]):
        for one, other in itertools.permutations(rows, 2):
            priors[one, other] = _prior(phrases[one][1], phrases[other][1]) * min(
                seconds[one], seconds[other]
            )
    return _Clusters(
        np.array([phrase.embedding for _, phrase in phrases]) * seconds[:, None], seconds, priors
    )


def _shrink(clusters: _Clusters) -> _Clusters:
    return _merge(clusters, np.inf, 1, _MAX_CLUSTERS // 2)


def _concatenate(one: _Clusters, other: _Clusters) -> _Clusters:
    priors = np.pad(one.priors, (0, len(other))) + np.pad(other.priors, (len(one), 0))
    return _Clusters(
        np.concatenate([one.totals, other.totals]), np.concatenate([one.seconds, other.seconds]), priors
    )


def _merge(
    clusters: _Clusters, threshold: float, min_count: int, max_count: int, short_seconds: float = 0
) -> _Clusters:
    """Agglomerative clustering, down to no fewer than `min_count` clusters.

    The most similar pair is merged while its similarity reaches `threshold`, or there are over `max_count` clusters.
    """
    merged = clusters.only(range(len(clusters)))
    totals, seconds, priors = merged.totals, merged.seconds, merged.priors
    # A sum's dot products are the sums of its parts', so a merge needs no pass over the embeddings.
    products = totals @ totals.T
    alive = np.ones(len(clusters), bool)

    def compare(rows: int | slice) -> Samples:
        # The similarity is halfway between average linkage, which penalises a varied voice, and centroid linkage,
        # which favours large clusters.
        scales = np.sqrt(seconds * np.sqrt(products.diagonal().clip(0))) + np.float32(1e-9)
        shorter = np.minimum(seconds[rows, None], seconds)
        found: Samples = products[rows] / (scales[rows, None] * scales)
        found += (priors[rows] / shorter).clip(-1, _SAME_LOCAL_BONUS)
        found += np.float32(_SHORT_CLUSTER_BONUS) * (shorter < short_seconds)
        return found

    similarity = compare(slice(None))
    np.fill_diagonal(similarity, -np.inf)
    # Each row's maximum is kept up to date, so that finding the best pair takes no scan of the whole matrix.
    best = similarity.max(axis=1)
    for count in range(len(clusters), min_count, -1):
        first = int(best.argmax())
        second = int(similarity[first].argmax())
        if best[first] < threshold and count <= max_count:
            break
        for table in (totals, seconds, priors, priors.T, products, products.T):
            table[first] += table[second]
        is_stale = alive & (np.maximum(similarity[:, first], similarity[:, second]) == best)
        alive[second], best[second] = False, -np.inf
        row = compare(first)
        row[~alive] = row[first] = -np.inf
        similarity[first] = similarity[:, first] = row
        similarity[second] = similarity[:, second] = -np.inf
        np.maximum(best, row, out=best)
        best[is_stale] = similarity[is_stale].max(axis=1)
    return merged.only(np.flatnonzero(alive).tolist())
