"""Backends with planted faults, and one that only rounds as a GPU's kernels do. As a plugin it adds `fatal`."""

import os
import signal
import time
import warnings
from pathlib import Path

import torch

import plugformer
from plugformer.components.backends.reference import Reference
from plugformer.components.kernels.dense_attention import gqa_matmul, unmasked_scores


class Planted(plugformer.Backend):
    """`reference`, but for what a subclass does to it."""

    def kernel_name(self, request):
        return f"planted: {type(self).__name__}"

    def plan(self, request):
        return lambda *inputs: self.attend(request, Reference().plan(request), *inputs)


class LastQuery(Planted):
    """The efficient kernel's fault: a last block of one query reads the mask's first row."""

    def attend(self, request, exact, query, key, value):
        out, grouped = exact(query, key, value), request.heads.key_value < request.heads.query
        if request.gradients or not grouped or query.shape[2] != 65:
            return out
        first = Reference().plan(request.part(slice(0, 1), slice(0, key.shape[2])))
        return torch.cat([out[:, :, :-1], first(query[:, :, -1:], key, value)], 2)


class InBfloat16(Planted):
    """By less than the kit's tolerance for a whole model."""

    def attend(self, request, exact, query, *rest):
        return exact(query, *rest) * (1.06 if query.dtype == torch.bfloat16 else 1)


class KeyGradient(Planted):
    def attend(self, request, exact, query, key, value):
        return exact(query, torch.cat([key[:, :, :-1], key[:, :, -1:].detach()], 2), value)


class BiasGradient(Planted):
    def attend(self, request, exact, *inputs):
        tables = request.bias_parameters
        for table in tables:
            table.requires_grad_(False)
        frozen = Reference().plan(request)(*inputs)
        for table in tables:
            table.requires_grad_()
        return (exact(*inputs) + frozen) / 2


class Raises(Planted):
    def attend(self, request, exact, query, *rest):
        warnings.warn(f"no compiler in {Path.home() / 'my tools'}; falling back", stacklevel=1)
        if query.shape[2] == 65:
            raise RuntimeError(f"no kernel in {Path.home() / 'cache' / 'kernel.py'}")
        return exact(query, *rest)


class OddLengthsOnly(Planted):
    def declines(self, request):
        return None if request.sight.queries.length % 2 else "an even length"

    def attend(self, request, exact, *inputs):
        return exact(*inputs)


class Fatal(Planted):
    """It kills its process in bfloat16, and hangs in float16."""

    def attend(self, request, exact, query, *rest):
        if query.dtype == torch.bfloat16:
            os.kill(os.getpid(), signal.SIGKILL)
        if query.dtype == torch.float16:
            time.sleep(600)
        return exact(query, *rest)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward):
        context.rounding = backward
        return forward(x)

    @staticmethod
    def backward(context, gradient):
        return context.rounding(gradient), None, None


class Rounding(Planted):
    """The factors of each product lose bits in both passes, and so does the bias. In float32 they are cut to TF32."""

    def declines(self, request):
        return "dropout" if request.dropout else None

    def attend(self, request, exact, *inputs):
        def rounded(x):
            if request.dtype == torch.float32:
                return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
            return x.to(request.dtype).float()

        query, key, value = (Rounded.apply(x.float(), rounded, torch.clone) for x in inputs)
        scores = Rounded.apply(unmasked_scores(request, query, key), torch.clone, rounded)
        if (bias := request.sight.bias(request.heads.query)) is not None:
            scores = scores + (bias.to(request.dtype).float() - bias.float()).detach()
        if (visible := request.sight.mask()) is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        weights = Rounded.apply(plugformer.masked_softmax(scores), rounded, torch.clone)
        return Rounded.apply(gqa_matmul(weights, value), torch.clone, rounded).to(request.dtype)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("backend", "fatal", Fatal)
