"""CTranslate2's own ways on a card."""

import numpy as np
import pytest
import torch

from rig import CACHE, media
from rig.units import load, run, tiny_whisper, work
from speechfleet.worker.devices.obstacles import find_obstacle
from speechfleet.worker.residency.faults import is_out_of_memory

STALE = "parallel_for failed: cudaErrorInvalidDevice: invalid device ordinal"


class Forgetful:
    """A model that has no room for two windows, and whose next call after saying so fails as CTranslate2's does."""

    def __init__(self, model, error):
        self._model, self._error, self.raised = model, error, []

    def __getattr__(self, name):
        def call(view, *args, **options):
            if self.raised[-1:] == [self._error]:
                self.raised.append(STALE)
            elif name == "generate" and view.shape[0] > 1:
                self.raised.append(self._error)
            else:
                return getattr(self._model, name)(view, *args, **options)
            raise RuntimeError(self.raised[-1])

        return call


@pytest.mark.parametrize(
    "error",
    ["CUDA failed with error out of memory", "cuBLAS failed with status CUBLAS_STATUS_NOT_INITIALIZED"],
)
def test_halved_batch_gets_past_the_error_that_out_of_memory_leaves(tmp_path, error):
    tiny_whisper(tmp_path, forced_tokens=30)
    unit = load(tmp_path, cache=tmp_path / "cache", engine="ctranslate2", window_seconds=5)
    unit.engine._model = model = Forgetful(unit.engine._model, error)
    (result,) = run(unit, work(media.save(tmp_path / "a.wav", media.speech()), language="en")).values()
    assert (model.raised, len(result.segments)) == ([error, STALE], 2)


@pytest.fixture
def on_card(tmp_path):
    if obstacle := find_obstacle("ctranslate2", "cuda:0", CACHE / "models"):
        pytest.skip(obstacle)
    tiny_whisper(tmp_path)
    return load(tmp_path, device="cuda:0", cache=tmp_path / "cache", engine="ctranslate2").engine


@pytest.mark.cuda
def test_encoder_output_stays_on_the_card_in_half_precision(on_card):
    (window,) = on_card.encode([on_card.features(media.hiss(1))], short=True)
    assert (window.is_cuda, window.dtype == torch.float16) == (
        True,
        torch.cuda.get_device_capability() >= (7, 0),
    )


@pytest.mark.cuda
def test_next_call_works_after_real_out_of_memory(on_card):
    features = on_card.features(media.hiss(1))
    (expected,) = on_card.encode([features], short=False)
    filler = torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device="cuda")
    with pytest.raises(RuntimeError) as caught:
        on_card.encode([features] * 512, short=False)
    del filler
    torch.cuda.empty_cache()
    assert is_out_of_memory(caught.value)
    assert np.allclose(on_card.encode([features], short=False)[0].cpu(), expected.cpu(), atol=0.01)
