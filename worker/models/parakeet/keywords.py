"""A beam search that favours keywords.

The search follows the greedy path, and forks at any likely enough token that begins or continues a keyword. A fork is
dropped when it stops spelling a keyword, and earns a score bonus only by finishing one. So where no keyword wins, the
text is that of greedy decoding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.limits import MAX_KEYWORDS
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.engine import EmittedToken, Encoded, Engine, Tokens, pack_tokens

#: The bonus that a keyword adds to a path's log probability: so much for each character, up to a maximum. Short
#: keywords get less, since they match by accident more often.
_CHARACTER_BONUS, _MAX_BONUS = 0.75, 10.0
#: Keyword bonuses are tuned for a list of `MAX_KEYWORDS`. They grow by this fraction for each tenfold shorter list,
#: since each keyword of a short list is more likely to be spoken.
_SHORT_LIST_GAIN = 0.25
#: The number of top tokens that a path tries in one decode step.
_MAX_FORKS = 32
#: The beam's width.
_MAX_PATHS = 8


@dataclass(eq=False, slots=True)
class TrieNode:
    """A node in the trie of the keywords' characters. Each keyword begins with a space."""

    #: The bonus of a keyword that ends at this node. The root holds the maximum bonus.
    bonus: float
    children: dict[str, "TrieNode"] = field(default_factory=dict)
    is_keyword: bool = False

    def follow(self, text: str) -> "TrieNode | None":
        node = self
        for character in text:
            child = node.children.get(character)
            if child is None:
                return None
            node = child
        return node


def keyword_trie(keywords: Sequence[str]) -> TrieNode:
    strength = 1 + _SHORT_LIST_GAIN * math.log10(MAX_KEYWORDS / max(1, len(keywords)))
    root = TrieNode(strength * _MAX_BONUS)
    for keyword in keywords:
        node = root
        for count, character in enumerate(f" {keyword.lower()}"):
            if character not in node.children:
                node.children[character] = TrieNode(min(root.bonus, strength * _CHARACTER_BONUS * count))
            node = node.children[character]
        node.is_keyword = True
    return root


@dataclass(frozen=True, slots=True)
class _Path:
    #: The LSTM's state before the last token.
    state: Samples
    tokens: tuple[EmittedToken, ...] = ()
    score: float = 0
    frame: int = 0
    #: The number of tokens emitted at this frame so far.
    symbols: int = 0
    #: The trie nodes of the keywords that the path's text is partway through, or has just finished.
    matches: tuple[TrieNode, ...] = ()
    #: Whether the path has left the greedy one, and so survives only by finishing one of its `matches`.
    needs_keyword: bool = False

    @property
    def earned(self) -> float:
        """The path's bonus if its current word ends here."""
        return max((node.bonus for node in self.matches if node.is_keyword), default=0)


class KeywordSearch:
    def __init__(self, engine: Engine, shape: Shape, texts: Sequence[str]) -> None:
        self._engine = engine
        self._shape = shape
        self._texts = texts

    def __call__(
        self, windows: Sequence[Encoded], tries: Sequence[TrieNode], bans: Sequence[NDArray[np.bool_]] = ()
    ) -> list[Tokens]:
        """Decode each window with its own keyword trie. `bans` has a mask of banned tokens for each window."""
        shape = self._shape
        beams = [[_Path(np.zeros(shape.state_size, np.float32))] for _ in windows]
        while moving := _earliest_paths(beams, windows):
            logits, states = self._engine.decode_step(
                [windows[row][path.frame] for row, path in moving],
                [path.tokens[-1].id if path.tokens else shape.blank_token_id for _, path in moving],
                np.array([path.state for _, path in moving]),
            )
            for (row, path), row_logits, state in zip(moving, logits, states, strict=True):
                if bans:
                    row_logits[: shape.vocab_size][bans[row]] = -np.inf
                beams[row] = [each for each in beams[row] if each is not path]
                beams[row] += self._extend(path, row_logits, state, tries[row])
            for row in {row for row, _ in moving}:
                beams[row] = _prune(beams[row], tries[row].bonus)
        found = []
        for beam in beams:
            ended = [path for path in beam if path.earned or not path.needs_keyword]
            best = max(ended, key=lambda path: path.score + path.earned)
            found.append(pack_tokens(best.tokens))
        return found

    def _extend(self, path: _Path, logits: Samples, state: Samples, root: TrieNode) -> Iterator[_Path]:
        """Yield the path's continuations: the best token, and each likely one that begins or extends a keyword."""
        shape = self._shape
        scores = logits[: shape.vocab_size]
        duration = shape.durations[int(logits[shape.vocab_size :].argmax())]
        best = int(scores.argmax())
        near = np.flatnonzero(scores > scores[best] - root.bonus)
        near = near[np.argsort(-scores[near], kind="stable")[:_MAX_FORKS]]
        log_probabilities = scores - scores[best] - np.log(np.exp(scores - scores[best]).sum())
        for token in near.tolist():
            score = path.score + float(log_probabilities[token])
            is_fork = token != best
            if token == shape.blank_token_id:
                if not is_fork or (path.needs_keyword and not path.earned):
                    yield replace(path, score=score, frame=path.frame + max(1, duration), symbols=0)
                continue
            text = self._texts[token]
            continued = _follow_all(path.matches, text)
            begun = _follow_all([root], text)
            earned = 0 if text[:1].isalnum() else path.earned
            needs_keyword = path.needs_keyword and not earned
            matches = continued if needs_keyword else continued + begun
            if (needs_keyword or is_fork) and not matches:
                continue
            advance = max(duration, path.symbols + 1 >= shape.max_symbols_per_step)
            emitted = EmittedToken(token, path.frame, duration, float(np.exp(log_probabilities[token])))
            symbols = 0 if advance else path.symbols + 1
            yield _Path(
                state,
                tokens=(*path.tokens, emitted),
                score=score + earned,
                frame=path.frame + advance,
                symbols=symbols,
                matches=matches,
                needs_keyword=needs_keyword or is_fork,
            )


def _follow_all(nodes: Sequence[TrieNode], text: str) -> tuple[TrieNode, ...]:
    """The nodes that `text` leads to from any of `nodes`. A token with no text leads nowhere."""
    if not text:
        return ()
    followed = (node.follow(text) for node in nodes)
    return tuple(node for node in followed if node)


def _earliest_paths(beams: Sequence[Sequence[_Path]], windows: Sequence[Encoded]) -> list[tuple[int, _Path]]:
    """The paths at the earliest frame of each unfinished beam, with the beam's row.

    The other paths wait, so that paths whose scores are compared have covered about the same audio.
    """
    earliest: list[tuple[int, _Path]] = []
    for row, beam in enumerate(beams):
        frame = min(path.frame for path in beam)
        if frame < len(windows[row]):
            earliest += [(row, path) for path in beam if path.frame == frame]
    return earliest


def _prune(beam: Sequence[_Path], max_bonus: float) -> list[_Path]:
    """Cut the beam to `_MAX_PATHS`, always keeping the best path that isn't waiting to finish a keyword.

    Of paths with the same frame, keyword matches and last two tokens, only one is kept.
    """
    leader = max((path for path in beam if not path.needs_keyword), key=lambda path: path.score)
    kept: dict[object, _Path] = {}
    ranked = sorted(
        beam, key=lambda path: -path.score - max((each.bonus for each in path.matches), default=0)
    )
    for path in [leader, *ranked]:
        if len(kept) < _MAX_PATHS and path.score > leader.score - max_bonus:
            key = (path.frame, path.needs_keyword, path.matches, *(token.id for token in path.tokens[-2:]))
            kept.setdefault(key, path)
    return list(kept.values())
