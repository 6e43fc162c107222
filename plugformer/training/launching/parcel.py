"""Sending work to a new interpreter, with the caller's own classes and the switches that it has set in PyTorch."""

import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from plugformer.components import fast_paths
from plugformer.identity.code import is_own
from plugformer.registry.discovery import installed

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def pack(thing: object) -> bytes:
    """`thing` and PyTorch's switches, for a new interpreter. The caller's own classes go as they are in memory."""
    registered = (item.origin.component for item in installed().items())
    names = {component.__module__ for component in registered if component} & sys.modules.keys()
    # Importing a module that is itself being imported here would start its sweep again.
    names |= set(_modules_being_run())
    # In a process that `multiprocessing` spawned, the script is in `sys.modules` under two names.
    names = {sys.modules[name].__name__ for name in names} & sys.modules.keys()
    with ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            if is_own(name, object):
                cloudpickle.register_pickle_by_value(module := sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(parcel := io.BytesIO()).dump((_read_switches(), thing))
    return parcel.getvalue()


def unpack(parcel: bytes) -> Any:
    switches, thing = pickle.loads(parcel)
    _set_switches(switches)
    return thing


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: object) -> Any:
        """cloudpickle cannot send a module that has a class of its own, as `torch.backends.cudnn` has."""
        if isinstance(thing, ModuleType) and type(thing) is not ModuleType:
            return import_module, (thing.__name__,)
        return super().reducer_override(thing)


def _modules_being_run() -> Iterator[str]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")) in sys.modules:
            yield name


def _switches() -> dict[str, Switch]:
    """How to read and how to set each. PyTorch has older and newer switches for TF32, and the older go first."""

    def attribute(owner: object, name: str) -> Switch:
        return partial(getattr, owner, name), partial(setattr, owner, name)

    def deterministic() -> tuple[bool, bool]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    backends: Any = torch.backends
    cuda, cudnn = backends.cuda, backends.cudnn
    reductions = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": (deterministic, lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1])),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "fast paths": (fast_paths.turned_off, fast_paths.turn_off),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "mkldnn": attribute(backends.mkldnn, "enabled"),
        **{f"cudnn.{name}": attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")},
        **{name: attribute(cuda.matmul, name) for name in (*reductions, "allow_fp16_accumulation")},
        **{
            f"fp32_precision {number}": attribute(owner, "fp32_precision")
            for number, owner in enumerate((backends, cuda.matmul, cudnn, cudnn.conv, backends.mkldnn.matmul))
        },
        **{
            f"{kernel} attention": (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        },
    }


def _read_switches() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _switches().items():
        with suppress(RuntimeError):  # an older switch cannot be read once a newer one disagrees with it
            values[name] = read()
    return values


def _set_switches(values: dict[str, Any]) -> None:
    for name, (_, write) in _switches().items():
        if name in values and _read_switches().get(name) != values[name]:
            write(values[name])
