"""Choosing the precision of Kokoro's decoder and vocoder, and checking at load that it sounds as float32 does."""

import logging

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.network import KokoroNetwork, Prompt
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.runtime.torch_layers import capability
from speechfleet.worker.residency.faults import describe, is_out_of_memory, is_sticky

logger = logging.getLogger(__name__)

#: The first major compute capability with tensor cores.
_TENSOR_CORES = 7
#: Rounding gives a spectral distance of about 0.003 in float16, and 0.03 in bfloat16.
_MAX_DISTANCE = 0.08
_WINDOW, _HOP = 1024, 256


def open_network(
    checkpoint: Checkpoint, setting: str, threads: int, example: Prompt, compiling: Compiling | None = None
) -> KokoroNetwork:
    """The network in the unit's `precision`, or in float32 if that precision fails on the example."""
    exact = KokoroNetwork(checkpoint, torch.float32, threads)
    # This also warms up, so that a missing library or a full device fails the load and not the first job.
    ((expected, _),) = exact([example])
    precision = choose_precision(setting, checkpoint.device)
    if precision == torch.float32:
        return exact
    try:
        network = KokoroNetwork(checkpoint, precision, threads, compiling)
        ((found, _),) = network([example])
        if not (distance := spectral_distance(found, expected)) < _MAX_DISTANCE:
            raise ValueError(f"its audio is at a spectral distance of {distance:.2f} from float32's")
    except Exception as error:
        if is_out_of_memory(error) or is_sticky(error):
            raise
        logger.warning(
            "Kokoro runs in float32, which is slower, since %s failed: %s", precision, describe(error)
        )
        return exact
    # float32 gets no graphs, since they would hold four times the memory.
    del exact
    network.record_graphs(example)
    return network


def choose_precision(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        return torch.float16 if capability(device) >= _TENSOR_CORES else torch.float32
    precision: torch.dtype = getattr(torch, setting)
    return precision


def spectral_distance(found: Samples, expected: Samples) -> float:
    """The relative difference of two clips' magnitude spectrograms, also known as their spectral convergence."""
    ours, theirs = (
        np.abs(np.fft.rfft(sliding_window_view(each, _WINDOW)[::_HOP] * np.hanning(_WINDOW)))
        for each in (found, expected)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
