import numpy as np
import pytest

from rig import media
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.models.recognition.fast_vad import fast_silero


@pytest.mark.parametrize("count", [1, 600, 20 * media.RATE])
def test_converted_graph_gives_sileros_own_probabilities(tmp_path, count):
    samples = np.resize(np.append(media.speech(), media.hiss(2)), count).astype(np.float32)
    found = SileroVad(fast_silero(tmp_path)).probabilities(samples)
    assert found == pytest.approx(SileroVad().probabilities(samples), abs=1e-4)
