"""The tensors that stand for a model."""

from torch import Tensor, nn


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and persistent buffers. A tensor that is tied under several names comes once."""
    first_names = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return dict(reversed(first_names.values()))
