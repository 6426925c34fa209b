"""Writing an ONNX graph whose matrix products are in int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from speechfleet.worker.models.runtime.weights import Weights

_RUNTIME = "com.microsoft"
_RUNTIME_OPERATORS = frozenset({"FastGelu", "MatMulIntegerToFloat", "MultiHeadAttention", "QuickGelu"})
_TINY = np.float32(1e-12)
#: GELU's output is never below minus this, so its uint8 range needs little room for negative values.
_GELU_DEPTH, _GELU_ZERO = 0.17, 32


@dataclass(frozen=True)
class Rows:
    """A matrix that is quantised to uint8."""

    name: str
    zero: int
    #: The quantisation scale: a constant, or the name of a tensor with one for each row.
    step: float | str


class Graph:
    def __init__(self, weight_limit: int) -> None:
        self.weight_limit = weight_limit
        self._model = helper.make_model(
            helper.make_graph([], "speechfleet", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_RUNTIME, 1)],
            ir_version=9,
        )
        self._graph = self._model.graph
        self._output_names: dict[str, str] = {}

    def input(self, name: str, rank: int, element: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, [None] * rank))
        return name

    def output(self, value: str, name: str) -> None:
        self._output_names[value] = name
        self._graph.output.add(name=name)

    def many(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. An input that isn't a value's name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        outputs = [f"{operator}{len(self._graph.node)}.{index}" for index in range(count)]
        domain = _RUNTIME if operator in _RUNTIME_OPERATORS else ""
        self._graph.node.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def step_for(self, x: str, axis: int, limit: float) -> str:
        """The scale that maps the largest magnitude along `axis` to `limit`."""
        peak = self("ReduceMax", self("Abs", x), axes=[axis])
        return self("Add", self("Div", peak, np.float32(limit)), _TINY)

    def round(self, x: str, zero: np.integer[Any]) -> str:
        """Quantise to the integer type of `zero`."""
        return self("QuantizeLinear", x, np.float32(1), zero)

    def rows(self, x: str) -> Rows:
        return self._rows(x, self.step_for(x, 1, 127), 128)

    def rectified_rows(self, x: str, depth: float, zero: int) -> Rows:
        """For values that are never below `-depth`, and so need only `zero` steps for their negative side."""
        step = self("Div", self("ReduceMax", x, axes=[1]), np.float32(255 - zero))
        return self._rows(x, self("Max", step, np.float32(depth / zero)), zero)

    def gelu_rows(self, x: str) -> Rows:
        return self.rectified_rows(x, _GELU_DEPTH, _GELU_ZERO)

    def linear(self, rows: Rows, weight: Weights, bias: Weights | None) -> str:
        scale = np.maximum(np.abs(weight).max(axis=1), _TINY) / np.float32(self.weight_limit)
        rounded = np.round(weight / scale[:, None]).astype(np.int8).T
        zero = np.uint8(rows.zero)
        if not isinstance(rows.step, str):
            step, shift = np.float32(rows.step), "" if bias is None else bias
            return self("MatMulIntegerToFloat", rows.name, rounded, step, scale, zero, "", shift)
        product = self("MatMulIntegerToFloat", rows.name, rounded, rows.step, scale, zero)
        return product if bias is None else self("Add", product, bias)

    def save(self, path: Path) -> None:
        """The weights go beside the graph, where ONNX Runtime maps them instead of parsing them."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [self._output_names.get(name, name) for name in names]
        weights = path.with_suffix(".weights").name
        onnx.save_model(self._model, path, save_as_external_data=True, location=weights)

    def _rows(self, x: str, step: str, zero: int) -> Rows:
        return Rows(self.round(self("Div", x, step), np.uint8(zero)), zero, step)

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def write_overflow_test(path: Path) -> None:
    """A graph that multiplies uint8 `rows` [any, 64] by the largest int8 weights."""
    graph = Graph(127)
    rows = graph.input("rows", 2, TensorProto.UINT8)
    graph.output(graph("MatMulInteger", rows, np.full((64, 32), 127, np.int8)), "product")
    graph.save(path)
