"""Running Triton's kernels on the CPU, in Triton's own interpreter, with what that lacks added.

It computes with NumPy, which has no bfloat16. It has no libdevice, which Inductor's kernels call. And a loop's variable
is a Python number in it, where a compiled kernel has a tensor.
"""

import builtins
import math
from functools import partial
from types import FunctionType

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle

from simulated_card import graphs, triton_compiler
from simulated_card.runtime import library, on_host

LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "floor", "ceil", "trunc", "fmod")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "log10", "copysign", "isinf", "isnan", "signbit")},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    "pow": np.power,
    "nearbyint": np.rint,
    "mul_rn": np.multiply,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
}

_execute = GridExecutor.__call__
_in_kernel = False
_prepared = set()
"""The modules whose functions the present launch has called."""


def install(execute):
    """Without `execute`, a kernel is only counted."""
    GridExecutor.__call__ = _launch if execute else lambda executor, *args, **kwargs: library.cuLaunchKernel()
    triton_compiler.install()  # for its choice among configurations
    _add_bfloat16()
    # flash-linear-attention keeps this function under a name of its own, where the interpreter would not replace it.
    tl.gather = partial(tl.gather, _semantic=interpreter.interpreter_semantic)
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, partial(_elementwise, function))
    for name in dir(libdevice):  # the others would return None, and fail somewhere else
        if isinstance(getattr(libdevice, name), FunctionType):
            setattr(libdevice, name, partial(_missing, name))
    ReduceOps.generic_reduce = _reduce_in_pairs
    _make_atomic_operands_contiguous()
    _make_loop_variables_tensors()
    _prepare_once_per_launch()
    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    object.__setattr__(options, "allowed_dot_input_precisions", precisions)


def _launch(executor, *args, **kwargs):
    with torch._C._DisableTorchDispatch():  # a dispatch mode sees nothing of a real launch
        _interpret_or_record(executor, args, kwargs)


def _interpret_or_record(executor, args, kwargs):
    """The interpreter is given the card's memory as it lies, since copying it to the host would count as a wait."""

    def view(value):
        return on_host(value) if hasattr(value, "is_cuda") else value

    args, kwargs = [view(value) for value in args], {name: view(value) for name, value in kwargs.items()}
    executor._init_args_hst = lambda args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *copies: None

    def interpret():
        global _in_kernel
        _in_kernel = True
        _prepared.clear()
        try:
            with np.errstate(all="ignore"):  # kernels compute on masked lanes too
                _execute(executor, *args, **kwargs)
        finally:
            _in_kernel = False

    library.cuLaunchKernel()
    graphs.run_or_record(interpret)


def _add_bfloat16():
    """The interpreter keeps a bfloat16 as its bits, in a uint16. Have each operation widen it, and then round."""
    builder = InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding(operation):
        def compute(self, *operands):
            result = operation(self, *map(_widened, operands))
            narrow = operands[-2].dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            return _rounded(result.data) if narrow else result

        return compute

    def cast_with_bfloat16(self, source, target):
        source = _widened(source)
        return _rounded(source.data) if target.scalar == tl.bfloat16 else cast(self, source, target)

    builder.unary_op, builder.binary_op, builder.ternary_op = (
        rounding(operation) for operation in (builder.unary_op, builder.binary_op, builder.ternary_op)
    )
    builder.cast_impl = cast_with_bfloat16
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    builder.get_bf16 = lambda self, value: _rounded(np.array([value]))


def _widened(operand):
    """A bfloat16 is the upper half of a float32."""
    if not isinstance(operand, TensorHandle) or operand.dtype.scalar != tl.bfloat16:
        return operand
    return TensorHandle(np.left_shift(operand.data, 16, dtype=np.uint32).view(np.float32), tl.float32)


def _rounded(values):
    """To the nearest bfloat16, and to an even one from halfway."""
    upper, lower = np.divmod(np.array(values, np.float32).view(np.uint32), 1 << 16)
    round_up = ~np.isnan(values) & (lower + upper % 2 > 1 << 15)
    return TensorHandle((upper + round_up).astype(np.uint16), tl.bfloat16)


def _tensor(values, dtype):
    shape = list(values.shape)
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, shape))


def _elementwise(function, *arguments):
    first = next(x for x in arguments if isinstance(x, tl.tensor))
    values = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in arguments))
    dtype = tl.int1 if values.dtype == bool else first.dtype
    values = values if values.dtype == bool else values.astype(first.handle.data.dtype)
    if any(isinstance(x, tl.tensor) and x.type.is_block() for x in arguments):
        return _tensor(values, dtype)
    return tl.tensor(TensorHandle(values, dtype), dtype)


def _missing(name, *arguments):
    raise NotImplementedError(f"Add libdevice.{name} to LIBDEVICE, in {__file__}.")


def _reduce_in_pairs(reduction, inputs):
    """Inductor reduces with functions of its own, which the interpreter would call for one element at a time."""
    axis, dtypes = reduction.axis, [x.dtype for x in inputs]
    arrays = [x.handle.data.ravel() if axis is None else np.moveaxis(x.handle.data, axis, 0) for x in inputs]
    while len(arrays[0]) > 1:  # every size is a power of two
        halves = [_tensor(a[start::2], dtype) for start in (0, 1) for a, dtype in zip(arrays, dtypes, strict=True)]
        combined = reduction.combine_fn.fn(*halves)
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple) else [combined])]
    if not reduction.keep_dims:
        arrays = [a[0] for a in arrays]
    else:
        arrays = [a.reshape([1] * len(inputs[0].shape)) if axis is None else np.moveaxis(a, 0, axis) for a in arrays]
    return [reduction.to_tensor(a, dtype) for a, dtype in zip(arrays, dtypes, strict=True)]


def _make_atomic_operands_contiguous():
    """The interpreter's atomic operations ignore strides, and so read past the end of an operand that is broadcast."""
    atomic = InterpreterBuilder.create_atomic_rmw

    def contiguous(x):
        return TensorHandle(np.ascontiguousarray(x.data), x.dtype) if isinstance(x, TensorHandle) else x

    InterpreterBuilder.create_atomic_rmw = lambda self, *operands: atomic(self, *map(contiguous, operands))


def _make_loop_variables_tensors():
    rewrite = InterpretedFunction.rewrite

    def kernel_range(*bounds):
        numbers = builtins.range(*bounds)
        if not _in_kernel:  # a kernel's module has ordinary functions too
            return numbers
        return (tl.tensor(TensorHandle(np.array([number], np.int32), tl.int32), tl.int32) for number in numbers)

    def rewrite_with_range(self):
        function = rewrite(self)
        function.__globals__["range"] = kernel_range
        return function

    InterpretedFunction.rewrite = rewrite_with_range


def _prepare_once_per_launch():
    """The interpreter patches `triton.language` anew whenever a kernel calls a function, which is most of its time."""
    patch = interpreter._patch_lang

    def patch_once(function):
        if _in_kernel and id(function.__globals__) in _prepared:
            return None  # only a launch's first call reads the result
        _prepared.add(id(function.__globals__))
        scope = patch(function)
        # Triton 3.6 converts a loop's bound with int(), which NumPy refuses for an array of one element.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return scope

    interpreter._patch_lang = patch_once
