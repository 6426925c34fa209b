"""Attention with a bias for each key, by whichever way is fastest on the GPU at hand.

A bias rules out the flash kernel, and the kernel that torch takes instead is slow. cuDNN's is fast, but it compiles
for each shape and can't save the result. Which of the other ways wins depends on the GPU, so a load times them.
"""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.runtime.torch_layers import attend
from speechfleet.worker.residency.faults import describe, is_sticky

logger = logging.getLogger(__name__)

#: Takes queries, stacked keys and values, and a bias of [rows, 1, 1, keys].
BiasedAttention = Callable[[Tensor, Tensor, Tensor], Tensor]

#: The flash kernel's head size must be a multiple of this.
_HEAD_MULTIPLE = 8
#: Stands for a bias of -inf, which would give NaN in a product.
_MASKED = -1e4
_TOLERANCE = 0.02
#: Another way must take under this fraction of the plain one's time, so that noise doesn't decide.
_MAX_TIME_FRACTION = 0.9
_TIMED_CALLS = 3


def attend_by_products(queries: Tensor, stacked: Tensor, bias: Tensor) -> Tensor:
    """For a single query, for which a fused kernel wastes nearly all of each tile."""
    scores = (queries * queries.shape[-1] ** -0.5) @ stacked[0].mT
    return scores.add_(bias).softmax(-1) @ stacked[1]


def attend_with_folded_bias(queries: Tensor, stacked: Tensor, bias: Tensor) -> Tensor:
    """For many queries. The bias becomes one more channel of the keys, so that the flash kernel can run."""
    size = queries.shape[-1]
    queries, stacked = (functional.pad(each, (0, _HEAD_MULTIPLE)) for each in (queries, stacked))
    queries[..., size] = size**0.5
    stacked[0, ..., size] = bias[:, :, 0].clamp(min=_MASKED)
    return functional.scaled_dot_product_attention(queries, *stacked, scale=size**-0.5)[..., :size]


def faster_attention(other: BiasedAttention, queries: Tensor, stacked: Tensor) -> BiasedAttention:
    """`other`, if on these examples it agrees with `attend` and is faster. Otherwise `attend`."""
    bias = stacked[0, :, :1, None, :, 0].contiguous()
    bias[..., -1] = -torch.inf
    arguments = queries, stacked, bias
    try:
        found, expected = (each(*arguments).float() for each in (other, attend))
        agrees = (found - expected).norm() <= _TOLERANCE * expected.norm()
        if agrees and _seconds(other, *arguments) < _MAX_TIME_FRACTION * _seconds(attend, *arguments):
            return other
    except RuntimeError as error:
        if is_sticky(error):
            raise
        logger.warning("%s is not used: %s", other.__name__, describe(error))
    return attend


def _seconds(attention: BiasedAttention, *arguments: Tensor) -> float:
    started = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        mixed = attention(*arguments)
    mixed[0, 0, 0, 0].item()  # Reading a value waits for the GPU.
    return time.perf_counter() - started
