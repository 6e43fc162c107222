"""Giving values to PyTorch's CUDA operators.

Each operator's CUDA implementation is wrapped, in the dispatcher. The real one runs first: it checks its arguments,
allocates its results, launches kernels that do nothing, and perhaps waits. The CPU's then computes the values into the
same memory. Since this happens below autograd, autocast and the compiler, none of them can tell.
"""

import threading
import warnings
from functools import partial

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from simulated_card import attention, formulas, graphs
from simulated_card.runtime import library, on_host

LEFT_ALONE = {
    # They launch no kernel.
    *("empty", "empty_strided", "set_", "resize_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
    # They only call those that attention.py computes.
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
}
FOR_ALL_DEVICES = ("copy_", "convolution", "convolution_backward")
"""These have one implementation, and so are not listed under CUDA, but they launch kernels that need values."""
READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
SMALL = 4096
"""Tensors of up to so many elements get values even when large ones are skipped, since the host may read them."""

_registrations = torch.library.Library("aten", "IMPL")


class _Thread(threading.local):
    in_operator = False


_thread = _Thread()


def install(skip_large_floats):
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in listed if name.startswith("aten::")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in dict.fromkeys((*names, *FOR_ALL_DEVICES)):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if packet not in LEFT_ALONE and not op.is_view:
                _registrations.impl(name, Operator(op, skip_large_floats).call, "CUDA", with_keyset=True)
    never = eval_frame._FrameAction.SKIP  # torch.compile is to trace neither this function nor what it calls
    eval_frame.set_code_exec_strategy(Operator.call.__code__, eval_frame._FrameExecStrategy(never, never))


class Operator:
    def __init__(self, op, skip_large_floats):
        self.op, self.name, self.skip_large_floats = op, op.overloadpacket.__name__, skip_large_floats
        self.real = torch.library.get_kernel(op, "CUDA").call_boxed
        if op in (torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Scalar_out):
            self.real = _power_of_number
        self.on_cpu = formulas.BY_OVERLOAD.get(op, op)
        self.parameters = op._schema.arguments
        self.names = [each.name for each in self.parameters]
        self.written = [each.name for each in self.parameters if each.is_write]
        self.tensor_places = [place for place, each in enumerate(self.parameters) if str(each.type) == "Tensor"]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.reads_values = not READ_VALUES.isdisjoint(op.tags) or self.name in formulas.NEED_A_SOLVER

    def call(self, keys, *args, **kwargs):
        as_tensors = self._numbers_as_tensors(args)
        if _thread.in_operator:  # one operator's host code calls another
            return self.real(keys, *as_tensors, **kwargs)
        with torch._C.DisableTorchFunction():
            if self._host_needs_values(args, kwargs):
                return self._on_cpu_after_waiting(args, kwargs)
            draw = self._draw(args, kwargs) if self.random else None
            results = self._run_host_code(keys, as_tensors, kwargs)
            if draw is not None:
                draw.end()
            self._compute(args if self.takes_numbers else as_tensors, kwargs, results, draw)  # a number is more precise
        return results

    def _draw(self, args, kwargs):
        generator = kwargs.get("generator") or next((arg for arg in args if isinstance(arg, torch.Generator)), None)
        call = self.op, *(tensor.shape for tensor in _tensors(args)), *(arg for arg in args if isinstance(arg, float))
        return graphs.Draw(generator or torch.cuda.default_generators[torch.cuda.current_device()], call)

    def _run_host_code(self, keys, args, kwargs):
        missed = library.simulated_enter_operator()
        _thread.in_operator = True
        try:
            if missed:
                raise NotImplementedError(f"Some operator before {self.name} got no values. Add it to FOR_ALL_DEVICES.")
            return self.real(keys, *args, **kwargs)
        finally:
            _thread.in_operator = False
            library.simulated_leave_operator()

    def _compute(self, args, kwargs, results, draw):
        named = dict(zip(self.names, args, strict=False), **kwargs)
        if self.skip_large_floats and not self._worth_computing(named, results):
            return
        if graphs.recorded() is not None and self.name != "copy_":  # a launch takes the host's scalars by value
            args = [arg.clone() if isinstance(arg, Tensor) and arg.is_cpu else arg for arg in args]
        if self.name in attention.KERNELS:
            computation = partial(attention.KERNELS[self.name], on_host(results), **_on_host_by_name(named))
        else:
            computation = partial(self.on_cpu, *on_host(args), **_on_host_by_name(kwargs))
            if not self.written:
                computation = partial(_store, on_host(_tensors(results)), computation)
        if draw is not None:
            computation = partial(_seeded_by, draw, computation)
        graphs.run_or_record(computation)

    def _worth_computing(self, named, results):
        """Indices, masks and counts decide what the host does next, so they are never skipped."""
        if self.name in attention.KERNELS:
            return False
        inputs = _tensors(list(named.values()))
        written = _tensors([named.get(name) for name in self.written] or results)
        return all(t.numel() <= SMALL for t in (*inputs, *written)) or not all(t.is_floating_point() for t in written)

    def _host_needs_values(self, args, kwargs):
        """Whether the real host code reads what one of its own kernels found, such as the size of the result."""
        if self.name in ("index", "_index_put_impl_"):
            return any(index is not None and index.is_cuda and index.dtype == torch.bool for index in args[1])
        return self.reads_values and kwargs.get("output_size") is None

    def _on_cpu_after_waiting(self, args, kwargs):
        torch.cuda.current_stream().synchronize()
        device = next(tensor.device for tensor in _tensors(args) if tensor.is_cuda)

        def upload(value, target=None):
            if not isinstance(value, Tensor):
                return value
            target = torch.empty_like(value, device=device) if target is None else target.resize_(value.shape)
            on_host(target).copy_(value)
            return target

        outs = [kwargs[each.name] for each in self.parameters if each.is_out]
        fresh = {each.name: torch.empty(0, dtype=kwargs[each.name].dtype) for each in self.parameters if each.is_out}
        values = self.op(*on_host(args), **(_on_host_by_name(kwargs) | fresh))
        if self.written and not outs:
            return args[0]
        if isinstance(values, tuple):
            return tuple(map(upload, values, outs or [None] * len(values)))
        return upload(values, *outs)

    def _numbers_as_tensors(self, args):
        """In `x + 2`, the 2 is a tensor in C++ and reaches us as a number. This makes it one of the result's type."""
        numbers = [i for i in self.tensor_places if i < len(args) and isinstance(args[i], int | float | complex)]
        if not numbers:
            return args
        args, tensors = list(args), [t for t in _tensors(args) if t.dtype != torch.bool] or _tensors(args)
        for place in numbers:
            dtype = torch.result_type(tensors[0], args[place])
            args[place] = torch.tensor(args[place], dtype=_WIDEST[type(args[place])], device="cpu").to(dtype)
        return args


_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def _power_of_number(keys, base, exponent, **out):
    """PyTorch's own puts `base` on the card as a special tensor, which cannot be handed to Python."""
    base = torch.full((), base, dtype=torch.result_type(base, exponent), device=exponent.device)
    return torch.pow(base, exponent, **out)


def _store(results, computation):
    for result, value in zip(results, _tensors(computation()), strict=False):
        if result.numel():
            result.copy_(value if value.shape == result.shape else value.reshape(result.shape))


def _seeded_by(draw, computation):
    """Draw on the CPU as a function of the CUDA generator's state, and leave the CPU's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash(draw.state()) % 2**63)
        computation()


def _on_host_by_name(kwargs):
    return {name: on_host(value) for name, value in kwargs.items()}


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
