"""A search that favours keywords.

It follows the greedy path, and forks where a likely enough token would go on to spell a keyword. A fork lives only
while it does so, and earns its bonus only for the whole word. So where no keyword wins, the text is the greedy one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.limits import MAX_KEYWORDS
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.engine import Encoded, Engine, Token, Tokens, pack_tokens

#: A keyword's bonus in log probability, for each character and at most. A short one is easily heard by mistake.
_CHARACTER_BONUS, _MAX_BONUS = 0.75, 10.0
#: Those are for the longest list. A list of a tenth its length makes each word likelier, and adds this share.
_SHORTER_LIST_SHARE = 0.25
_MAX_FORKS, _MAX_PATHS = 32, 8


@dataclass(eq=False, slots=True)
class Node:
    """A node in the trie of the keywords' characters. Each keyword begins with a space."""

    #: What a keyword that ends here earns. The root has the most that any can.
    bonus: float
    children: dict[str, "Node"] = field(default_factory=dict)
    is_keyword: bool = False

    def follow(self, text: str) -> "Node | None":
        node: Node | None = self
        for character in text:
            node = node and node.children.get(character)
        return node


def keyword_tree(keywords: Sequence[str]) -> Node:
    strength = 1 + _SHORTER_LIST_SHARE * math.log10(MAX_KEYWORDS / max(1, len(keywords)))
    root = Node(strength * _MAX_BONUS)
    for keyword in keywords:
        node = root
        for count, character in enumerate(f" {keyword.lower()}"):
            if character not in node.children:
                node.children[character] = Node(min(root.bonus, strength * _CHARACTER_BONUS * count))
            node = node.children[character]
        node.is_keyword = True
    return root


@dataclass(frozen=True, slots=True)
class _Path:
    #: The LSTM's state before the last token.
    state: Samples
    tokens: tuple[Token, ...] = ()
    score: float = 0
    frame: int = 0
    #: The tokens written at this frame so far.
    symbols: int = 0
    #: The keywords that the end of its text begins to spell.
    matches: tuple[Node, ...] = ()
    #: It has left the greedy path, and must finish one of those.
    is_bound: bool = False

    @property
    def earned(self) -> float:
        """Its bonus if the word ends here."""
        return max((node.bonus for node in self.matches if node.is_keyword), default=0)


class KeywordSearch:
    def __init__(self, engine: Engine, shape: Shape, texts: Sequence[str]) -> None:
        self._engine, self._shape, self._texts = engine, shape, texts

    def __call__(
        self, windows: Sequence[Encoded], trees: Sequence[Node], bans: Sequence[NDArray[np.bool_]] = ()
    ) -> list[Tokens]:
        """`bans` has, for each window, the tokens that it may not write."""
        shape = self._shape
        beams = [[_Path(np.zeros(shape.state_size, np.float32))] for _ in windows]
        # The paths that are furthest behind move, so that rivals have heard about the same sound.
        while moving := [
            (row, path)
            for row, beam in enumerate(beams)
            if (frame := min(each.frame for each in beam)) < len(windows[row])
            for path in beam
            if path.frame == frame
        ]:
            logits, states = self._engine.step(
                [windows[row][path.frame] for row, path in moving],
                [path.tokens[-1].id if path.tokens else shape.blank_token_id for _, path in moving],
                np.array([path.state for _, path in moving]),
            )
            for (row, path), own, state in zip(moving, logits, states, strict=True):
                if bans:
                    own[: shape.vocab_size][bans[row]] = -np.inf
                beams[row] = [each for each in beams[row] if each is not path]
                beams[row] += self._extend(path, own, state, trees[row])
            for row in {row for row, _ in moving}:
                beams[row] = _prune(beams[row], trees[row].bonus)
        ended = ([path for path in beam if path.earned or not path.is_bound] for beam in beams)
        return [pack_tokens(max(beam, key=lambda path: path.score + path.earned).tokens) for beam in ended]

    def _extend(self, path: _Path, logits: Samples, state: Samples, root: Node) -> Iterator[_Path]:
        shape = self._shape
        scores, move = logits[: shape.vocab_size], shape.durations[int(logits[shape.vocab_size :].argmax())]
        best = int(scores.argmax())
        near = np.flatnonzero(scores > scores[best] - root.bonus)
        near = near[np.argsort(-scores[near], kind="stable")[:_MAX_FORKS]]
        logs = scores - scores[best] - np.log(np.exp(scores - scores[best]).sum())
        for token in near.tolist():
            score, is_fork = path.score + float(logs[token]), token != best
            if token == shape.blank_token_id:
                if not is_fork or (path.is_bound and not path.earned):
                    yield replace(path, score=score, frame=path.frame + max(1, move), symbols=0)
                continue
            text = self._texts[token]
            going_on = tuple(node for each in path.matches if text and (node := each.follow(text)))
            begun = (node,) if text and (node := root.follow(text)) else ()
            earned = 0 if text[:1].isalnum() else path.earned
            is_bound = path.is_bound and not earned
            matches = going_on if is_bound else going_on + begun
            if (is_bound or is_fork) and not matches:
                continue
            step = max(move, path.symbols + 1 >= shape.max_symbols_per_step)
            written = Token(token, path.frame, move, float(np.exp(logs[token])))
            symbols = 0 if step else path.symbols + 1
            yield _Path(
                state,
                (*path.tokens, written),
                score + earned,
                path.frame + step,
                symbols,
                matches,
                is_bound or is_fork,
            )


def _prune(beam: Sequence[_Path], max_bonus: float) -> list[_Path]:
    """The best path that needs no keyword always stays. Of paths that have come together again, the best does."""
    leader = max((path for path in beam if not path.is_bound), key=lambda path: path.score)
    kept: dict[object, _Path] = {}
    for path in [
        leader,
        *sorted(beam, key=lambda path: -path.score - max((each.bonus for each in path.matches), default=0)),
    ]:
        if len(kept) < _MAX_PATHS and path.score > leader.score - max_bonus:
            kept.setdefault(
                (path.frame, path.is_bound, path.matches, *(each.id for each in path.tokens[-2:])), path
            )
    return list(kept.values())
