"""CUDA graphs. PyTorch's own code captures them, with its memory pools and its checks, and this supplies the values.

As on a real card, capturing computes nothing, and a replay reads and writes the addresses that were captured.
"""

import atexit
import ctypes
import traceback

import torch

from simulated_card.runtime import library, set_callback

_graphs = {}
"""The computations of each graph, by its handle."""
_recording = None
_draws = []
"""Those of the capture under way."""
_advances = {}
"""How far each kind of random call has been seen to advance its generator."""


class Draw:
    """A random operator's place in its generator's stream, which is the same in a replay as in an eager run.

    A replay advances the generator for the whole graph at once. How far each operator goes cannot be read during a
    capture, so that is taken from the same call in an earlier eager run.
    """

    def __init__(self, generator, call):
        self.generator, self.call = generator, call
        self.captured = _recording is not None and torch.cuda.is_current_stream_capturing()
        self.start = None if self.captured else generator.get_offset()
        self.still_to_go = 0

    def end(self):
        if not self.captured:
            _advances[self.call] = self.generator.get_offset() - self.start
            return
        for earlier in _draws:
            earlier.still_to_go += _advances.get(self.call, 4)
        _draws.append(self)

    def state(self):
        return self.generator.initial_seed(), self.generator.get_offset() - self.still_to_go


def run_or_record(computation):
    """Do what a kernel does, which is a call with no arguments. During a capture, keep that for the replays."""
    if _recording is not None and torch.cuda.is_current_stream_capturing():
        _recording.append(computation)
    else:
        computation()


def recorded():
    """How many computations the capture under way has so far, or None."""
    return None if _recording is None else len(_recording)


def install():
    set_callback("simulated_on_capture", _begin)
    set_callback("simulated_on_captured", _end, ctypes.c_void_p)
    set_callback("simulated_on_replay", _replay, ctypes.c_void_p)
    set_callback("simulated_on_destroy", lambda graph: _graphs.pop(graph, None), ctypes.c_void_p)

    @atexit.register
    def stop_calling_python():  # graphs may be destroyed while the interpreter shuts down
        for name in ("simulated_on_destroy", "simulated_on_wait"):
            ctypes.c_void_p.in_dll(library, name).value = None


def _begin():
    global _recording
    _recording = []
    _draws.clear()


def _end(graph):
    global _recording
    _graphs[graph], _recording = _recording, None


def _replay(graph):
    """Whether it succeeded, since no exception can pass through the runtime."""
    try:
        with torch.inference_mode(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for computation in _graphs[graph]:
                computation()
    except Exception:
        traceback.print_exc()
        return False
    return True
