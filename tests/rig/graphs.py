"""CUDA graphs without a GPU: a replay repeats the recorded operators on the recorded tensors, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from speechfleet.worker.models.runtime import cuda_graphs


class Tape(TorchDispatchMode):
    """Records each operator, and on exit undoes its writes, since capturing a real CUDA graph runs nothing."""

    def __init__(self):
        super().__init__()
        self.calls, self._before = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert "_local_scalar_dense" not in str(operator), "a graph can't wait for the device"
        assert "lift_fresh" not in str(operator), "a graph can't copy from the host"
        arguments = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        for each in operator._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                self._before.append((arguments[each.name], arguments[each.name].clone()))
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result

    def __exit__(self, *details):
        super().__exit__(*details)
        for tensor, values in reversed(self._before):
            tensor.copy_(values)
        self._before = []

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class FakeRecorder:
    def __init__(self):
        self.recorded = []

    def warm_up(self, step):
        step()

    def record(self, step):
        with Tape() as tape:
            step()
        self.recorded.append(step.args)
        return tape.replay


def fake_graphs(monkeypatch, recorder=None):
    recorder = recorder or FakeRecorder()
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda *_: recorder)
    return recorder


def addresses(*holders):
    """The data pointer of each tensor attribute of these objects. A CUDA graph needs them to stay the same."""
    return {
        (number, name): each.data_ptr()
        for number, holder in enumerate(holders)
        for name, each in vars(holder).items()
        if isinstance(each, torch.Tensor)
    }
