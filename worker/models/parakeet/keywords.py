"""A beam search that favours keywords, for a whole batch at once, on NumPy's arrays or torch's.

The search follows the greedy path, and forks at any likely enough token that begins or continues a keyword. A fork is
dropped when it stops spelling a keyword, and earns a score bonus only by finishing one. So where no keyword wins, the
text is that of greedy decoding.

An engine drives the search: it runs the networks for the `moving` paths, and gives their `Choices` to `advance`. No
shape here depends on a value, so a GPU can do that without waiting for the host.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

from speechfleet.worker.models.parakeet.engine import Tokens, emitted_tokens
from speechfleet.worker.models.parakeet.keyword_trie import NO_NODE, NODE_STRIDE, Array, Trie

#: The number of top tokens that a path tries in one decode step.
MAX_FORKS = 32
#: The beam's width.
MAX_PATHS = 8
#: How many overlapping keywords a path can be partway through. The ones that began earliest are kept.
_MAX_MATCHES = 3
#: Only this many of a decode step's best paths are compared, to find those that repeat each other.
_MAX_COMPARED = MAX_PATHS**2
_HASH_FACTOR = 1_000_003


class Problem(NamedTuple):
    """What stays the same during a search."""

    trie: Trie
    #: For each window, the root of its keywords in the trie, and the frame at which it ends.
    roots: Array
    ends: Array
    #: For each token, whether it starts with a letter or a digit, and so goes on with the word before it.
    continues_word: Array
    blank: int
    max_symbols: int


class Paths(NamedTuple):
    """Each window's beam. All arrays are [windows, paths], and an unused path has a score of -inf."""

    score: Array
    frame: Array
    #: The number of tokens emitted at this frame so far.
    symbols: Array
    #: Whether the path has left the greedy one, and so survives only by finishing one of its `matches`.
    needs_keyword: Array
    last_token: Array
    token_before: Array
    #: Along a third axis, the trie nodes of the keywords that the path is partway through or has just finished.
    matches: Array


class Choices(NamedTuple):
    """Each path's likeliest next tokens as [windows, paths, tokens], the best first."""

    tokens: Array
    log_probabilities: Array
    #: The predicted duration in frames, as [windows, paths].
    duration: Array


class Step(NamedTuple):
    """How each path came about in one decode step. Its token is the blank if it emitted none."""

    parent: Array
    token: Array
    frame: Array
    duration: Array
    probability: Array


def first_paths(starts: NDArray[np.int64], blank: int, count: int) -> Paths:
    """Beams with room for `count` paths, of which one is in use. It is at its window's frame in `starts`."""
    zeros = np.zeros((len(starts), count), np.int64)
    score = np.full(zeros.shape, -np.inf, np.float32)
    score[:, 0] = 0
    matches = np.full((*zeros.shape, _MAX_MATCHES), NO_NODE, np.int64)
    return Paths(score, zeros + starts[:, None], zeros, zeros > 0, zeros + blank, zeros + blank, matches)


def moving(paths: Paths, ends: Array) -> Array:
    """A mask of the paths at the earliest frame of each unfinished beam.

    The other paths wait, so that paths whose scores are compared have covered about the same audio.
    """
    xp = array_namespace(ends)
    frames = xp.where(paths.score == -math.inf, ends[:, None], paths.frame)
    return (frames == xp.min(frames, axis=1, keepdims=True)) & (frames < ends[:, None])


def advance(problem: Problem, paths: Paths, choices: Choices) -> tuple[Paths, Step]:
    """Extend the moving paths by their choices, and prune each beam. The choices of other paths are ignored."""
    xp = array_namespace(paths.score)
    windows, _, forks = choices.tokens.shape
    extended, emitted = _extend(problem, paths, choices)
    extended = Paths(*(xp.reshape(each, (windows, -1, *each.shape[3:])) for each in extended))
    picks, is_kept = _prune(problem, extended)
    rows = xp.arange(windows, device=device(picks))[:, None]
    kept = Paths(*(each[rows, picks] for each in extended))
    parent, fork = picks // forks, picks % forks
    step = Step(
        parent,
        token=emitted[rows, parent, fork],
        frame=paths.frame[rows, parent],
        duration=choices.duration[rows, parent],
        probability=xp.exp(choices.log_probabilities[rows, parent, fork]),
    )
    return kept._replace(score=xp.where(is_kept, kept.score, -math.inf)), step


def best_paths(problem: Problem, paths: Paths) -> Array:
    """The index of each finished beam's winner."""
    xp = array_namespace(paths.score)
    reward = _reward(problem.trie, paths)
    return xp.argmax(xp.where(paths.needs_keyword & (reward == 0), -math.inf, paths.score + reward), axis=1)


def trace_back(
    steps: Sequence[NDArray[np.float32]], best: NDArray[np.int64], starts: NDArray[np.int64], blank: int
) -> list[Tokens]:
    """The tokens of each window's `best` path. Each of `steps` is a `Step` as one array [windows, paths, fields]."""
    rows = np.arange(len(best))
    taken = []
    for step in reversed(steps):
        fields = step[rows, best]
        best = fields[:, 0].astype(np.int64)
        taken.append(fields[:, 1:])
    return emitted_tokens(np.stack(taken[::-1], axis=1), starts, blank)


def _reward(trie: Trie, paths: Paths) -> Array:
    """Each path's bonus if its current word ends here."""
    return array_namespace(paths.score).max(trie.rewards[paths.matches], axis=-1)


def _extend(problem: Problem, paths: Paths, choices: Choices) -> tuple[Paths, Array]:
    """Every path with each of its choices, as [windows, paths, choices], and the token that each emits.

    A choice that isn't allowed gets a score of -inf. A path that waits has one choice, which changes nothing.
    """
    xp = array_namespace(paths.score)
    trie = problem.trie
    before = Paths(*(each[:, :, None] for each in paths))
    moves = moving(paths, problem.ends)[..., None]
    tokens = xp.where(moves, choices.tokens, problem.blank)
    log_probabilities = xp.where(moves, choices.log_probabilities, 0)
    emits = tokens != problem.blank
    is_fork = xp.arange(tokens.shape[2], device=device(tokens)) > 0
    roots = problem.roots[:, None, None]

    reward = _reward(trie, before)
    earned = xp.where(emits & ~problem.continues_word[tokens], reward, 0)
    still_needs_keyword = before.needs_keyword & (earned == 0)
    needs_keyword = still_needs_keyword | (is_fork & emits)
    # A path may begin another keyword only once it owes none.
    followed = _follow(trie, before.matches, xp.where(still_needs_keyword, NO_NODE, roots), tokens)

    may_emit = ~needs_keyword | (followed[..., -1] != NO_NODE)
    may_be_blank = ~is_fork | (before.needs_keyword & (reward == 0))
    is_unlikely = log_probabilities <= log_probabilities[..., :1] - trie.bonuses[roots]
    is_allowed = xp.where(emits, may_emit, may_be_blank) & ~is_unlikely & (moves | ~is_fork)

    duration = choices.duration[..., None]
    must_move_on = ~emits | (before.symbols + 1 >= problem.max_symbols)
    frames = xp.where(must_move_on & (duration == 0), 1, duration) * moves
    extended = Paths(
        score=xp.where(is_allowed, before.score + log_probabilities + earned, -math.inf),
        frame=before.frame + frames,
        symbols=xp.where(frames > 0, 0, before.symbols + emits),
        needs_keyword=needs_keyword,
        last_token=xp.where(emits, tokens, before.last_token),
        token_before=xp.where(emits, before.last_token, before.token_before),
        matches=xp.where(emits[..., None], followed, before.matches),
    )
    return extended, tokens


def _follow(trie: Trie, matches: Array, roots: Array, tokens: Array) -> Array:
    """The nodes that each token leads to from its path's `matches` and from its root, the deepest last."""
    xp = array_namespace(tokens)
    nodes = xp.concat([xp.broadcast_to(matches, (*tokens.shape, _MAX_MATCHES)), roots[..., None]], axis=-1)
    keys = nodes * NODE_STRIDE + tokens[..., None]
    edges = xp.searchsorted(trie.keys, keys)
    return xp.sort(xp.where(trie.keys[edges] == keys, trie.targets[edges], NO_NODE), axis=-1)[..., 1:]


def _prune(problem: Problem, paths: Paths) -> tuple[Array, Array]:
    """The indices of up to `MAX_PATHS` paths in each beam, and a mask of those that are kept.

    The leader, the best path that isn't waiting to finish a keyword, always stays. The others are ranked by their
    score with the bonus that they hope for. Of paths with the same frame, matches and last two tokens, one is kept.
    """
    xp = array_namespace(paths.score)
    bonuses = problem.trie.bonuses
    rows, columns = (xp.arange(size, device=device(bonuses)) for size in paths.score.shape)
    rows = rows[:, None]
    leader = xp.argmax(xp.where(paths.needs_keyword, -math.inf, paths.score), axis=1)[:, None]
    is_hopeless = paths.score <= paths.score[rows, leader] - bonuses[problem.roots][:, None]
    rank = xp.where(is_hopeless, math.inf, -paths.score - xp.max(bonuses[paths.matches], axis=-1))
    rank = xp.where(columns == leader, -math.inf, rank)
    order = xp.argsort(rank, axis=1)[:, :_MAX_COMPARED]

    key = paths.frame
    for field in (
        paths.needs_keyword,
        paths.last_token,
        paths.token_before,
        *xp.unstack(paths.matches, axis=-1),
    ):
        key = key * _HASH_FACTOR + field
    key = key[rows, order]
    places = columns[: order.shape[1]]
    repeats = xp.any((key[:, :, None] == key[:, None]) & (places[:, None] > places), axis=2)
    is_dropped = repeats | is_hopeless[rows, order]
    chosen = xp.argsort(places + _MAX_COMPARED * is_dropped, axis=1)[:, :MAX_PATHS]
    return order[rows, chosen], ~is_dropped[rows, chosen]
