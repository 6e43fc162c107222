"""CUDA graphs on a CPU: capturing fixes each operator and the address of each tensor, and changes nothing."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from plugformer.components.generation import graphed_steps, steps
from plugformer.components.kernels import matmul
from plugformer.components.replay import cuda_graph


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.replays = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} waits for the device"
        written = [a for a, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
        self.before += [(tensor, tensor.clone()) for tensor in written]
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, tree_map_only(torch.Tensor, Frozen, (args, kwargs or {}, out))))
        return out

    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for func, frozen in self.calls:
                args, kwargs, out = tree_map_only(Frozen, Frozen.tensor, frozen)
                for target, value in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(target, torch.Tensor):
                        target.copy_(value)

    def pool(self):
        return None


class Frozen:
    """A tensor as a kernel sees it. If its memory has moved since, a GPU would read whatever lies there now."""

    def __init__(self, tensor):
        self.view, self.address = tensor.as_strided(tensor.shape, tensor.stride()), tensor.data_ptr()

    def tensor(self):
        assert self.view.data_ptr() == self.address, "a replay reads memory that has been freed"
        return self.view


def imitate_graphs(monkeypatch):
    """Returns the list of graphs captured."""
    captured, stream = [], SimpleNamespace(wait_stream=lambda other: None, workspace=False)

    @contextmanager
    def on_stream(entered):
        yield
        stream.workspace = True

    @contextmanager
    def capture(graph, *arguments, **options):
        assert not stream.workspace, "cuBLAS's workspace is outside the pool, and would be freed with any other graph"
        with graph:
            yield
        for tensor, value in reversed(graph.before):
            tensor.copy_(value)
        captured.append(graph)

    for name, stand_in in {"CUDAGraph": Graph, "graph": capture, "current_stream": lambda: stream}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(cuda_graph, "clear_cublas_workspaces", lambda: setattr(stream, "workspace", False))
    monkeypatch.setattr(cuda_graph, "_side_stream", lambda device: stream)
    monkeypatch.setattr(graphed_steps, "can_graph", steps.replayable)
    monkeypatch.setattr(matmul, "plain_cpu", lambda *tensors: False)
    return captured


def watch_graphs(monkeypatch):
    """The same for real ones."""
    captured = []

    class Counted(torch.cuda.CUDAGraph):
        replays = 0

        def replay(self):
            captured.extend([self] * (not self.replays))
            self.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return captured
