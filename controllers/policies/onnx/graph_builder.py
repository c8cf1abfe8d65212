"""Building an ONNX graph from Python expressions."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(
        self, operator: str, *inputs: Any, output_index: int = 0, **attributes: Any
    ) -> SymbolicTensor:
        """Add an `operator` node, and return its output at `output_index`.

        An input that is not a `SymbolicTensor` becomes a constant: float32 for a Python number.
        """
        input_names = [self._get_input_name(value) for value in inputs]
        output = f"value{len(self.nodes)}"
        outputs = [*(f"{output}_{unused}" for unused in range(output_index)), output]
        self.nodes.append(helper.make_node(operator, input_names, outputs, **attributes))
        return SymbolicTensor(self, output)

    def _get_input_name(self, value: Any) -> str:
        if isinstance(value, SymbolicTensor):
            return value.name
        array = np.asarray(value, np.float32 if isinstance(value, int | float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)


class SymbolicTensor:
    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.name = name
        self.graph = graph

    def apply_op(self, operator: str, *other_inputs: Any, **attributes: Any) -> SymbolicTensor:
        return self.graph.add_node(operator, self, *other_inputs, **attributes)

    def reshape_batch(self, *shape: int) -> SymbolicTensor:
        return self.apply_op("Reshape", np.array([-1, *shape], np.int64))

    def gather(self, indices: Any, axis: int) -> SymbolicTensor:
        return self.apply_op("Gather", np.asarray(indices, np.int64), axis=axis)

    def gather_columns(self, indices: Any) -> SymbolicTensor:
        return self.gather(indices, axis=1)

    def transpose(self) -> SymbolicTensor:
        """Transpose each matrix of a [batch, rows, columns] tensor."""
        return self.apply_op("Transpose", perm=[0, 2, 1])

    def __add__(self, other: Any) -> SymbolicTensor:
        return self.apply_op("Add", other)

    def __sub__(self, other: Any) -> SymbolicTensor:
        return self.apply_op("Sub", other)

    def __mul__(self, other: Any) -> SymbolicTensor:
        return self.apply_op("Mul", other)

    def __truediv__(self, other: Any) -> SymbolicTensor:
        return self.apply_op("Div", other)

    def __matmul__(self, other: Any) -> SymbolicTensor:
        return self.apply_op("MatMul", other)
