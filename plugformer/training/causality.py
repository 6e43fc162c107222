"""Probing a model for leaks from the future, which would look like a win."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from plugformer.blueprint import Blueprint
from plugformer.checkpoints.provenance import plugins_used
from plugformer.components.architectures import Model
from plugformer.components.model.trial import gradient_reaches
from plugformer.components.seeds import same_noise, stream
from plugformer.composition.spec import ModelSpec
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.training.job import Job

ROWS, LONGEST, VOCABULARY = 2, 512, 1024
HALVINGS, LARGEST_LOGIT = 8, 1e4
TOLERANCE = 1e-4
"""Of the largest logit. A causal model usually gives exactly 0, but a mixture of experts regroups its tokens."""
ROUNDING = " So little may be rounding: see whether the part works in less than float32."


def _shallow(job: Job) -> ModelSpec:
    """Each distinct layer once, since causal layers in sequence are causal, and a small vocabulary.

    A plugin's layers are all kept: they may differ by their place in the stack, or read what earlier ones left.
    """
    spec = job.blueprint.spec
    if in_doubt(job):
        return spec
    if spec.vocab_size > VOCABULARY:  # the settings for generation name tokens that it would lack
        spec = replace(spec, vocab_size=VOCABULARY, start_token=spec.start_token and 0, eos=None, processors=())
    return replace(spec, stacks=tuple(replace(s, layers=tuple(dict.fromkeys(s.layers)), loops=1) for s in spec.stacks))


def in_doubt(job: Job) -> bool:
    """Whether the model holds a plugin's part. The test suite already shows that the bundled parts are causal."""
    return bool(plugins_used(job.blueprint.spec.choices(), job.config.registry))


def probe_once(job: Job, passed: set[ModelSpec]) -> Exception | None:
    """Probe a model unless an equal one is in `passed`. A crash is returned, and its run will then report it."""
    if (spec := _shallow(job)) not in passed:
        try:
            probe(job)
        except PlugformerError:
            raise
        except Exception as error:
            return error
        passed.add(spec)
    return None


def refuse_leaks(job: Job, action: str) -> None:
    """Probe a single model, if it is in doubt, before it is trained or scored."""
    try:
        if in_doubt(job):
            probe(job)
    except ConfigError as error:
        raise ConfigError(f"This model cannot be {action}: {error}") from None


@torch.no_grad()
def probe(job: Job) -> None:
    """Refuse a model whose predictions move with later tokens or with other rows, in evaluation or in training."""
    outline = job.blueprint.outline()
    if not (outline.causal and outline.head.predicts_tokens):
        return
    spec, device = _shallow(job), job.hardware.device
    limits = [stack.limit for stack in outline.stacks if stack.limit is not None]
    length = min(LONGEST, *limits, max((job.run.train.length, *job.run.eval.lengths)))
    with stream("causality"):
        model = _unsettled(Blueprint(spec, job.blueprint.registry).create()).to(device)
        tokens = torch.randint(spec.vocab_size, (ROWS, length)).to(device)
        others = (tokens + torch.randint(1, max(2, spec.vocab_size), (ROWS, length)).to(device)) % spec.vocab_size
    half = job.hardware.cuda and job.hardware.dtype != torch.float32  # some GPU kernels run in nothing else

    source = {"source": tokens} if model.reads_source else {}

    @contextmanager
    def seeded(seed: int) -> Iterator[None]:
        with same_noise("causality", seed), torch.autocast(device.type, job.hardware.dtype, enabled=half):
            job.hardware.seed(seed)
            yield

    def logits(inputs: Tensor, seed: int = 0) -> Tensor:
        with seeded(seed):
            out: Tensor = model(inputs, **source).logits.float()
        return out

    def is_noise(moved: Tensor, original: Tensor, changed: Tensor) -> bool:
        """A part such as RReLU draws only for some inputs, so that other tokens give every token other noise."""
        if moved > 2 * (logits(tokens, seed=1) - original).abs().max():
            return False
        with seeded(0):
            return not gradient_reaches(model, {"inputs": tokens, **source}, changed)

    tolerance = max(TOLERANCE, 2 * torch.finfo(job.hardware.dtype).eps) if half else TOLERANCE
    for training in (False, True) if job.run.train.steps else (False,):
        _set_mode(model, training)
        original = logits(tokens)
        for _ in range(HALVINGS):  # without a real norm, such large weights overflow, and NaN would hide any leak
            if original.abs().max() < LARGEST_LOGIT:
                break
            for parameter in model.parameters():
                parameter.mul_(0.5)
            original = logits(tokens)
        allowed = tolerance * original.abs().max() + 10 * (logits(tokens) - original).abs().max()
        for changed, fault, change in _trials(length):
            changed = changed.to(device)
            moved = (logits(torch.where(changed, others, tokens)) - original)[~changed].abs().max()
            if moved > allowed and not is_noise(moved, original, changed):
                hint = ROUNDING if moved < 10 * tolerance * original.abs().max() else ""
                raise ConfigError(
                    f"it {fault}{' in training mode' if training else ''}. Changing {change} by {float(moved):.2g}, "
                    f"so its loss would mean nothing.{hint} `plugformer check KIND=NAME` tests a component further."
                )


def _trials(length: int) -> Iterator[tuple[Tensor, str, str]]:
    """Which tokens to change, and what it shows if any other's logits move."""
    row, column = torch.meshgrid(torch.arange(ROWS), torch.arange(length), indexing="ij")
    for cut in sorted({1, length // 3, length // 2 + 1, length - 1} & {*range(1, length)}):
        yield column >= cut, "leaks the future", f"the tokens from position {cut} on moved the logits before it"
    for changed in (0, ROWS - 1):
        yield row == changed, "leaks between the rows of a batch", "one row's tokens moved another's logits"


def _unsettled(model: Model) -> Model:
    """Add noise to the weights. A gate that starts at zero would otherwise hide a leak until training opened it."""
    for parameter in model.parameters():
        spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.add_(torch.randn_like(parameter), alpha=spread)
    return model


def _set_mode(model: Model, training: bool) -> None:
    for module in model.train(training).modules():
        if isinstance(module, nn.Dropout):
            module.eval()
