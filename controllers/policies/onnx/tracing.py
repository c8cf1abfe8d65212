"""An array namespace that records a network's NumPy code as ONNX nodes.

Each array carries an example value, which gives its shape and dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
from onnx import helper

from simyard.controllers.policies.onnx.graph_builder import SymbolicTensor
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_BATCH_SIZE = 13  # A prime, by which a reshape recognizes the batch axis
_MAX_INDEX = 2**62
_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "clip": "Clip",
    "cos": "Cos",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "where": "Where",
}
"""By NumPy's name, the functions that have the arguments of an ONNX operator."""


class TracedArray:
    __array_ufunc__ = None  # So that NumPy defers to the reflected operators

    def __init__(self, tensor: SymbolicTensor, example: Array) -> None:
        self.tensor = tensor
        self.example = example
        self.shape = example.shape
        self.ndim = example.ndim
        self.dtype = example.dtype

    @classmethod
    def from_tensor(
        cls, tensor: SymbolicTensor, shape: Sequence[int], dtype: Any = np.float32
    ) -> TracedArray:
        """`shape` omits the batch axis."""
        return cls(tensor, np.zeros((_BATCH_SIZE, *shape), dtype))

    def __len__(self) -> int:
        return len(self.example)

    def __getattr__(self, name: str) -> Any:
        """Offer the namespace's functions as methods, as NumPy does."""
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(TRACER, name)
        if name in ("reshape", "transpose"):
            return lambda *sizes: function(self, np.ravel(sizes).tolist() or None)
        return partial(function, self)

    def __getitem__(self, key: Any) -> TracedArray:
        """Support integers, slices, None and an ellipsis."""
        keys = key if isinstance(key, tuple) else (key,)
        entries = [entry for entry in keys if entry is not None]
        tensor = self.tensor
        is_from_end = False
        for position, entry in enumerate(entries):
            if entry is ...:
                is_from_end = True
                continue
            if isinstance(entry, int | np.integer):
                entry = slice(entry, entry + 1 or None)
            if not isinstance(entry, slice) or (entry.step or 1) < 0:
                raise InputError(f"export cannot index an array with {entry!r}. Use xp.take.")
            if entry != slice(None):
                axis = position - len(entries) if is_from_end else position
                stop = _MAX_INDEX if entry.stop is None else entry.stop
                arguments = np.array([[entry.start or 0], [stop], [axis], [entry.step or 1]])
                tensor = tensor.apply_op("Slice", *arguments)
        sliced = TracedArray(tensor, self.example[key])
        keeps_axes = all(entry is ... or isinstance(entry, slice) for entry in keys)
        return sliced if keeps_axes else _reshape(sliced, sliced.shape)

    def _apply(self, name: str, *others: Any, is_reflected: bool = False) -> Any:
        return _apply_operator(name, *((*others, self) if is_reflected else (self, *others)))

    __neg__ = partialmethod(_apply, "negative")
    __abs__ = partialmethod(_apply, "abs")
    __add__ = __radd__ = partialmethod(_apply, "add")
    __mul__ = __rmul__ = partialmethod(_apply, "multiply")
    __sub__ = partialmethod(_apply, "subtract")
    __rsub__ = partialmethod(_apply, "subtract", is_reflected=True)
    __truediv__ = partialmethod(_apply, "divide")
    __rtruediv__ = partialmethod(_apply, "divide", is_reflected=True)
    __matmul__ = partialmethod(_apply, "matmul")
    __rmatmul__ = partialmethod(_apply, "matmul", is_reflected=True)
    __pow__ = partialmethod(_apply, "power")
    __gt__ = partialmethod(_apply, "greater")
    __ge__ = partialmethod(_apply, "greater_equal")
    __lt__ = partialmethod(_apply, "less")
    __le__ = partialmethod(_apply, "less_equal")


class _Tracer:
    def __getattr__(self, name: str) -> Any:
        attribute = getattr(np, name)
        if isinstance(attribute, type) or not callable(attribute):
            return attribute
        return partial(_call_function, name)


def _call_function(name: str, *arguments: Any, **options: Any) -> Any:
    values = (y for x in arguments for y in (x if isinstance(x, list | tuple) else [x]))
    if not any(isinstance(value, TracedArray) for value in values):
        return getattr(np, name)(*arguments, **options)  # A constant
    if name not in _FUNCTIONS:
        raise InputError(
            f"export cannot convert the network's call of `{name}`. Valid choices: "
            f"{', '.join(sorted(_FUNCTIONS))}."
        )
    return _FUNCTIONS[name](*arguments, **options)


def _add_node(
    operator: str, function: Callable[..., Any], operands: Sequence[Any], **attributes: Any
) -> TracedArray:
    """Convert `operands` to one dtype, as ONNX requires, except for the condition of a Where."""
    start = 1 if operator == "Where" else 0
    is_integer = all(
        np.asarray(getattr(x, "example", x)).dtype.kind in "iu" for x in operands[start:]
    )
    dtype = np.int64 if is_integer and operator != "Div" else np.float32
    operands = [*operands[:start], *(_cast(x, dtype) for x in operands[start:])]
    graph = next(x.tensor.graph for x in operands if isinstance(x, TracedArray))
    tensor = graph.add_node(operator, *(getattr(x, "tensor", x) for x in operands), **attributes)
    with np.errstate(all="ignore"):
        return TracedArray(tensor, function(*(getattr(x, "example", x) for x in operands)))


def _apply_operator(name: str, *operands: Any) -> TracedArray:
    return _add_node(_OPERATORS[name], getattr(np, name), operands)


def _cast(x: Any, dtype: Any) -> Any:
    if not isinstance(x, TracedArray):
        return np.asarray(x, dtype)
    if x.dtype == dtype:
        return x
    tensor = x.tensor.apply_op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return TracedArray(tensor, x.example.astype(dtype))


def _reshape(x: TracedArray, shape: Sequence[int]) -> TracedArray:
    example = x.example.reshape(shape)
    sizes = np.array(example.shape)
    sizes[np.argmax(sizes % _BATCH_SIZE == 0)] = -1
    return TracedArray(x.tensor.apply_op("Reshape", sizes), example)


def _transpose(x: TracedArray, axes: Sequence[int] | None = None) -> TracedArray:
    order = [axis % x.ndim for axis in axes or reversed(range(x.ndim))]
    return TracedArray(x.tensor.apply_op("Transpose", perm=order), x.example.transpose(order))


def _swap_axes(x: TracedArray, first: int, second: int) -> TracedArray:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _transpose(x, order)


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    return _add_node("Concat", lambda *parts: np.concatenate(parts, axis), arrays, axis=axis)


def _expand_dims(x: TracedArray, axis: int) -> TracedArray:
    return _reshape(x, np.expand_dims(x.example, axis).shape)


def _take(x: TracedArray, indices: Any, axis: int) -> TracedArray:
    return TracedArray(x.tensor.gather(indices, axis), x.example.take(indices, axis))


def _reduce(name: str, x: TracedArray, axis: Any, keepdims: bool = False) -> TracedArray:
    x = _cast(x, np.float32)
    axes = np.atleast_1d(axis)
    if name == "sum":  # In this opset, only ReduceSum takes its axes as an input.
        tensor = x.tensor.apply_op("ReduceSum", axes, keepdims=int(keepdims))
    else:
        operator = f"Reduce{name.title()}"
        tensor = x.tensor.apply_op(operator, axes=axes.tolist(), keepdims=int(keepdims))
    return TracedArray(tensor, getattr(np, name)(x.example, axis=axis, keepdims=keepdims))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_apply_operator, name) for name in _OPERATORS},
    **{name: partial(_reduce, name) for name in ("sum", "mean", "max", "min")},
    "astype": _cast,
    "concatenate": _concatenate,
    "expand_dims": _expand_dims,
    "log1p": lambda x: _apply_operator("log", x + 1),
    "reshape": _reshape,
    "square": lambda x: x * x,
    "stack": lambda arrays, axis=0: _concatenate([_expand_dims(x, axis) for x in arrays], axis),
    "swapaxes": _swap_axes,
    "take": _take,
    "transpose": _transpose,
}
TRACER: Any = _Tracer()
"""The namespace. On arrays that do not depend on the graph's inputs, it is NumPy."""
