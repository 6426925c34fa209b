"""A worker with the fake Parakeet, whose diarizer runs its torch networks once for each input and then replays them.

python -m harness.fake_diarizer SLEEP_SECONDS AUDIO_SECONDS_A_BATCH

The arguments are `harness.fake_parakeet`'s. The diarizer's batches are as large as on a large GPU.
"""

import runpy
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize import model, torch_models
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.ranges import Integers, offsets_of

#: This many samples from the middle of a piece's audio identify the piece.
_KEY_SAMPLES = 64


def clip_keys(clips: Clips) -> list[Hashable]:
    """Identify each clip by its piece, its start in that piece and its length, whatever else is in the batch."""
    audio = clips.audio
    piece_keys = [each[len(each) // 2 :][:_KEY_SAMPLES].tobytes() for each in audio.arrays]
    starts = clips.ranges[offsets_of(np.bincount(clips.owners)), 0]
    pieces = audio.offsets.searchsorted(starts, "right") - 1
    columns = pieces.tolist(), (starts - audio.offsets[pieces]).tolist(), clips.lengths.tolist()
    return [(piece_keys[piece], start, length) for piece, start, length in zip(*columns, strict=True)]


def replayed(known: dict[Hashable, Samples], keys: Sequence[Hashable], run: Callable[[], Samples]) -> Samples:
    """A row of the network's output for each key. The network runs only if a key is new."""
    if not all(key in known for key in keys):
        known.update(zip(keys, run(), strict=True))
    return np.array([known[key] for key in keys])


def replay_networks() -> None:
    segment, embed = torch_models.TorchSegmentation.forward, torch_models.TorchGe2e.__call__
    scores: dict[Hashable, Samples] = {}
    embeddings: dict[Hashable, Samples] = {}

    def replay_segmentation(self: torch_models.TorchSegmentation, windows: Clips) -> Samples:
        return replayed(scores, clip_keys(windows), lambda: segment(self, windows))

    def replay_embedding(
        self: torch_models.TorchGe2e, clips: Clips, owners: Integers, firsts: Integers
    ) -> Samples:
        by_clip = clip_keys(clips)
        keys = [
            (by_clip[owner], first) for owner, first in zip(owners.tolist(), firsts.tolist(), strict=True)
        ]
        return replayed(embeddings, keys, lambda: embed(self, clips, owners, firsts))

    torch_models.TorchSegmentation.forward = replay_segmentation
    torch_models.TorchGe2e.__call__ = replay_embedding


if __name__ == "__main__":
    replay_networks()
    model._batch_windows = lambda _: model._MAX_GPU_WINDOWS
    runpy.run_module("harness.fake_parakeet", run_name="__main__")
