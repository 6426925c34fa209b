"""A job's keywords as a trie whose edges are tokens, in arrays that a search can look up on any device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from speechfleet.contract.limits import MAX_KEYWORDS

#: A NumPy array or a torch tensor.
Array = Any

#: The bonus that a keyword adds to a path's log probability: so much for each character, up to a maximum. Short
#: keywords get less, since they match by accident more often.
_CHARACTER_BONUS, _MAX_BONUS = 0.75, 10.0
#: Keyword bonuses are tuned for a list of `MAX_KEYWORDS`. They grow by this fraction for each tenfold shorter list,
#: since each keyword of a short list is more likely to be spoken.
_SHORT_LIST_GAIN = 0.25
#: Node zero is where a token leads that spells no keyword. It has no edges and no bonus.
NO_NODE, _ROOT = 0, 1
#: An edge's key is its node times this, plus its token.
NODE_STRIDE = 2**24
#: The key that ends the edges, so that a binary search always lands on one.
LAST_KEY = 2**62


class Trie(NamedTuple):
    """A node is the beginning of a keyword, in lower case and with a space before it."""

    #: The edges' keys in ascending order, and the node that each leads to.
    keys: Array
    targets: Array
    #: For each node, the bonus of a keyword that ended there. A root has the maximum bonus.
    bonuses: Array
    #: For each node, its bonus if a keyword does end there, and otherwise zero.
    rewards: Array


def keyword_trie(tokens_by_text: Mapping[str, Sequence[int]], keywords: Sequence[str]) -> Trie:
    """The trie has an edge for every token that fits, so a keyword is found in any tokenisation."""
    spelled = {f" {keyword.lower()}" for keyword in keywords}
    # Longer beginnings get higher numbers, so that sorting a path's nodes ranks them by depth.
    beginnings = sorted({each[:end] for each in spelled for end in range(1, len(each) + 1)}, key=len)
    nodes = {text: node for node, text in enumerate(["", *beginnings], _ROOT)}
    longest_token = max(map(len, tokens_by_text))
    edges = [(LAST_KEY, NO_NODE)]
    for text, node in nodes.items():
        for cut in range(max(0, len(text) - longest_token), len(text)):
            for token in tokens_by_text.get(text[cut:], ()):
                edges.append((nodes[text[:cut]] * NODE_STRIDE + token, node))
    keys, targets = np.array(sorted(edges)).T.copy()

    strength = 1 + _SHORT_LIST_GAIN * math.log10(MAX_KEYWORDS / max(1, len(keywords)))
    unscaled = [min(_MAX_BONUS, _CHARACTER_BONUS * (len(text) - 1)) for text in beginnings]
    bonuses = np.float32(strength) * np.array([0, _MAX_BONUS, *unscaled], np.float32)
    is_keyword = np.array([False, *(text in spelled for text in nodes)])
    return Trie(keys, targets, bonuses, bonuses * is_keyword)


def merge_tries(tries: Sequence[Trie]) -> tuple[Trie, Array]:
    """One trie for a batch, and the root in it of each of `tries`. A job's windows share one copy."""
    distinct = {id(trie): trie for trie in tries}
    sizes = [len(trie.bonuses) for trie in distinct.values()]
    offsets = dict(zip(distinct, np.cumsum([0, *sizes]), strict=False))
    shifted = [
        trie._replace(
            keys=trie.keys[:-1] + offsets[key] * NODE_STRIDE, targets=trie.targets[:-1] + offsets[key]
        )
        for key, trie in distinct.items()
    ]
    keys, targets, bonuses, rewards = map(np.concatenate, zip(*shifted, strict=True))
    merged = Trie(np.append(keys, LAST_KEY), np.append(targets, NO_NODE), bonuses, rewards)
    return merged, np.array([offsets[id(trie)] + _ROOT for trie in tries])
