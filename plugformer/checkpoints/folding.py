"""A model under the standard parametrization that computes the same logits, for formats that have no multipliers."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.heads import LanguageHead
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.multipliers import Place
from plugformer.components.precision import without_autocast
from plugformer.components.seeds import same_noise
from plugformer.components.weights import GroupedLinear, Linear
from plugformer.composition.builder import assemble
from plugformer.composition.spec import STANDARD
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.verify.trial import trial_inputs

ROUNDING = 1e-4


def folded(model: Model, registry: Registry) -> Model:
    """A copy, with each multiplier moved into the weights next to it. It is refused unless a trial shows it equal."""
    with torch.device("cpu"):
        plain = assemble(replace(model.spec, parametrization=STANDARD), registry)
    plain.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
    plain.to(model.device)
    plain.copy_settings_from(model)
    with same_noise("folding"):
        inputs = trial_inputs(model)
    for place, factor in model.construction.multipliers.items():
        for parameter in _absorbing(plain, place, inputs):
            parameter.detach().mul_(factor)
    expected, actual = _logits(model, inputs), _logits(plain, inputs)
    allowed = max(ROUNDING, 8 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
    if not torch.allclose(actual, expected, 0, allowed):
        raise ConfigError(
            f"The multipliers of parametrization={model.spec.parametrization.name} cannot be moved into this model's "
            "weights without changing its outputs. Keep it as a plugformer checkpoint."
        )
    return plain


def _absorbing(model: Model, place: Place, inputs: dict[str, Tensor]) -> list[Tensor]:
    """The parameters to which the multiplied value is proportional."""
    what, path = place
    module = model.get_submodule(path)
    if what == "branch":  # a sublayer's projections to the residual stream, or else a norm's gain and bias
        ends: list[nn.Module] = [
            m for m in module.modules() if isinstance(m, Linear | GroupedLinear) and m.role == "residual"
        ]
        return [parameter for end in ends or [module] for parameter in end.parameters()]
    if what == "scores":  # the queries' norm if they have one, and else their projection
        stages = [m for name, m in module.named_modules() if "query" in name and _weighted(m)]
        return [parameter for stage in stages[-1:] for parameter in stage.parameters()]
    matrix = module.output if isinstance(module, LanguageHead) else module
    if isinstance(matrix, Linear):
        return [matrix.weight]
    return list(_last_before_logits(model, inputs).parameters())  # a tied table must stay as the embedding needs it


def _last_before_logits(model: Model, inputs: dict[str, Tensor]) -> nn.Module:
    called: list[nn.Module] = []
    with ExitStack() as stack:
        for module in model.modules():
            if _weighted(module) and module is not model.head and not any(module.children()):
                stack.enter_context(module.register_forward_hook(lambda its, *_: called.append(its)))
        _logits(model, inputs)
    return called[-1]


def _weighted(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _logits(model: Model, inputs: dict[str, Tensor]) -> Tensor:
    with evaluating(model), same_noise("folding"), without_autocast(model.device):
        logits: Tensor = model(**inputs).logits
    return logits
