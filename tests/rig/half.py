"""float16 products on a CPU, summed in float32 as tensor cores sum them.

On a CPU with no float16 arithmetic, torch's own kernels are about thirty times slower than this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional

_BMM, _LINEAR = torch.bmm, functional.linear


def _bmm(left, right, *, out=None):
    if left.dtype != torch.float16:
        return _BMM(left, right, out=out)
    assert right.dtype == out.dtype == torch.float16
    return out.copy_(_BMM(left.float(), right.float()))


def _linear(x, weight, bias=None):
    if x.dtype != torch.float16:
        return _LINEAR(x, weight, bias)
    assert weight.dtype == torch.float16
    return _LINEAR(x.float(), weight.float(), None if bias is None else bias.float()).half()


@contextmanager
def quick_float16() -> Iterator[None]:
    with patch.object(torch, "bmm", _bmm), patch.object(functional, "linear", _linear):
        yield
