"""Writing an ONNX graph whose matrix products are in int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from speechfleet.worker.models.runtime.weights import Weights

_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = frozenset({"FastGelu", "MatMulIntegerToFloat", "MultiHeadAttention", "QuickGelu"})
_TINY = np.float32(1e-12)
#: GELU's output is never below `-_GELU_DEPTH`. So it is quantised to uint8 with the low zero point `_GELU_ZERO`, which
#: leaves most of the range for positive values.
_GELU_DEPTH, _GELU_ZERO = 0.17, 32


@dataclass(frozen=True)
class QuantisedRows:
    """A matrix of activations, quantised to uint8. `name` is its tensor in the graph, and `zero` its zero point."""

    name: str
    zero: int
    #: The quantisation scale: a constant, or the name of a tensor with one for each row.
    scale: float | str


class Graph:
    """Builds an ONNX graph. Calling it with an operator and inputs adds a node, and returns its output's name."""

    def __init__(self, weight_limit: int) -> None:
        self.weight_limit = weight_limit
        self._model = helper.make_model(
            helper.make_graph([], "speechfleet", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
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
        """Add a node with `count` outputs. A string input names a tensor, and any other input becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        outputs = [f"{operator}{len(self._graph.node)}.{index}" for index in range(count)]
        domain = _CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else ""
        self._graph.node.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def scale_for(self, x: str, axis: int, limit: float) -> str:
        """The scale that maps the largest magnitude along `axis` to `limit`."""
        peak = self("ReduceMax", self("Abs", x), axes=[axis])
        return self("Add", self("Div", peak, np.float32(limit)), _TINY)

    def round(self, x: str, zero: np.integer[Any]) -> str:
        """Quantise to the integer type of `zero`."""
        return self("QuantizeLinear", x, np.float32(1), zero)

    def quantise_rows(self, x: str) -> QuantisedRows:
        """Quantise each row of `x` symmetrically, with a scale of its own."""
        return self._quantise(x, self.scale_for(x, 1, 127), 128)

    def quantise_rectified(self, x: str, depth: float, zero: int) -> QuantisedRows:
        """Quantise each row to uint8 with the zero point `zero`, for an activation that is never below `-depth`."""
        scale = self("Div", self("ReduceMax", x, axes=[1]), np.float32(255 - zero))
        return self._quantise(x, self("Max", scale, np.float32(depth / zero)), zero)

    def quantise_gelu(self, x: str) -> QuantisedRows:
        return self.quantise_rectified(x, _GELU_DEPTH, _GELU_ZERO)

    def linear(self, rows: QuantisedRows, weight: Weights, bias: Weights | None) -> str:
        weight_scale = np.maximum(np.abs(weight).max(axis=1), _TINY) / np.float32(self.weight_limit)
        rounded = np.round(weight / weight_scale[:, None]).astype(np.int8).T
        zero = np.uint8(rows.zero)
        if not isinstance(rows.scale, str):
            scale = np.float32(rows.scale)
            shift = "" if bias is None else bias  # An empty name is ONNX's omitted input.
            return self("MatMulIntegerToFloat", rows.name, rounded, scale, weight_scale, zero, "", shift)
        product = self("MatMulIntegerToFloat", rows.name, rounded, rows.scale, weight_scale, zero)
        return product if bias is None else self("Add", product, bias)

    def save(self, path: Path) -> None:
        """Save the graph, with its weights in a separate file that ONNX Runtime can memory-map instead of parsing."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [self._output_names.get(name, name) for name in names]
        weights = path.with_suffix(".weights").name
        onnx.save_model(self._model, path, save_as_external_data=True, location=weights)

    def _quantise(self, x: str, scale: str, zero: int) -> QuantisedRows:
        return QuantisedRows(self.round(self("Div", x, scale), np.uint8(zero)), zero, scale)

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
