import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from speechfleet.worker.device.speaker_cache.local import LocalSpeakerCache, SpeakerKey

KEYS = st.builds(
    SpeakerKey, st.sampled_from("mn"), st.sampled_from(["ann", " ANN ", "bo"]), st.integers(0, 1)
)
ARRAYS = st.integers(0, 12).flatmap(
    lambda count: st.sampled_from(
        [
            (np.zeros(count, np.float32), 4 * count),
            (torch.zeros(count, dtype=torch.bfloat16), 2 * count),
            ("text", 0),
        ]
    )
)


def contain(inner):
    def pack(kind, items):
        values = [value for value, _ in items]
        return dict(enumerate(values)) if kind is dict else kind(values), sum(size for _, size in items)

    return st.builds(pack, st.sampled_from([list, tuple, dict]), st.lists(inner, max_size=3))


class Lru(RuleBasedStateMachine):
    """Checks the cache against a reference LRU: a dict of sizes, oldest first."""

    def __init__(self):
        super().__init__()
        self.cache, self.sizes, self.hits, self.misses = LocalSpeakerCache(100), {}, 0, 0

    @rule(key=KEYS, sized=st.recursive(ARRAYS, contain, max_leaves=6))
    def put(self, key, sized):
        assert self.cache.put(key, sized[0]) == (sized[1] <= 100)
        self.sizes.pop(key.folded(), None)
        self.sizes |= {key.folded(): sized[1]} if sized[1] <= 100 else {}
        while sum(self.sizes.values()) > 100:
            del self.sizes[next(iter(self.sizes))]

    @rule(key=KEYS)
    def get(self, key):
        found = self.cache.get(key) is not None
        assert found == (key.folded() in self.sizes)
        self.hits, self.misses = self.hits + found, self.misses + (not found)
        if found:
            self.sizes[key.folded()] = self.sizes.pop(key.folded())

    @rule(name=st.sampled_from([None, "Ann", "bo"]))
    def clear(self, name):
        left = {key: size for key, size in self.sizes.items() if name and key.voice != name.lower()}
        assert self.cache.clear(name) == len(self.sizes) - len(left)
        self.sizes = left
        if name is None:
            self.hits = self.misses = 0

    @invariant()
    def counts_agree(self):
        counts = len(self.sizes), sum(self.sizes.values()), 100, self.hits, self.misses
        assert tuple(self.cache.status().model_dump().values()) == counts
        assert all(key in self.cache for key in self.sizes)


TestLru = Lru.TestCase
TestLru.settings = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def test_zero_is_no_limit():
    cache = LocalSpeakerCache(0)
    assert all(cache.put(SpeakerKey("m", name), np.zeros(10**6)) for name in "ab")
    assert cache.status().bytes == 16 * 10**6


def test_counts_hold_under_threads():
    cache = LocalSpeakerCache(400)

    def churn(seed):
        rng = random.Random(seed)
        for _ in range(2000):
            key = SpeakerKey("m", rng.choice("abcdefgh"))
            if cache.get(key) is None:
                cache.put(key, np.zeros(10))
            if rng.random() < 0.05:
                cache.clear(key.voice)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(6)))
    status = cache.status()
    assert (status.hits + status.misses, status.bytes) == (12_000, 80 * status.entries)


def test_entry_keeps_neither_a_views_base_nor_a_gradients_history():
    cache, weights, base = LocalSpeakerCache(100), torch.ones(1000, requires_grad=True), np.ones(1000)
    cache.put(SpeakerKey("m", "a"), {"x": [(2 * weights)[:2], base[:2]]})
    alive = [weakref.ref(weights), weakref.ref(base)]
    del weights, base
    gc.collect()
    tensor, array = cache.get(SpeakerKey("m", "a"))["x"]
    assert [each() for each in alive] == [None, None]
    assert (tensor.untyped_storage().nbytes(), tensor.tolist(), array.tolist()) == (8, [2, 2], [1, 1])


@pytest.mark.cuda
def test_entry_holds_no_device_memory():
    cache, before = LocalSpeakerCache(0), torch.cuda.memory_allocated()
    cache.put(SpeakerKey("m", "a"), {"x": [torch.ones(2**20, device="cuda")]})
    assert (torch.cuda.memory_allocated(), cache.status().bytes) == (before, 2**22)
