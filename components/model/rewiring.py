"""Keeping a wiring true to its layer, after someone has replaced the layer, its attention or a modifier by hand."""

from dataclasses import replace

from torch import nn

from plugformer.components.model.wiring import Attached, Wiring, claim_plain_attend, stateful_modules
from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.modifier import Modifier
from plugformer.registry.errors import ConfigError


def rewired(wiring: Wiring, layer: nn.Module) -> Wiring:
    """For the parts that `layer` now holds. It is `wiring` itself if they are the same, or are merely wrapped."""
    attention, cross = wiring.attention, wiring.cross_attention
    if not (_holds(layer, attention) and (cross is None or _holds(layer, cross))):
        newcomers = [found for found in _attentions(layer) if found is not attention and found is not cross]
        if newcomers and not _holds(layer, attention):
            attention = newcomers.pop(0)
        if newcomers and cross is not None and not _holds(layer, cross):
            cross = newcomers.pop(0)
    modifiers = _modifiers(attention, wiring)
    same_modifiers = len(modifiers) == len(wiring.modifiers) and all(
        modifiers.get(attached.name) is attached.modifier for attached in wiring.modifiers
    )
    if same_modifiers and attention is wiring.attention and cross is wiring.cross_attention:
        return wiring
    return replace(
        wiring,
        attention=attention,
        cross_attention=cross,
        modifiers=tuple(Attached(name, modifier, modifier.changes()) for name, modifier in modifiers.items()),
        stateful=stateful_modules(layer, attention),
        plain_attend=claim_plain_attend(attention, cross),
    )


def _holds(layer: nn.Module, part: nn.Module) -> bool:
    return any(module is part for module in layer.modules())


def _attentions(module: nn.Module) -> list[Attention]:
    """In the order that they were added, without those inside another."""
    if isinstance(module, Attention):
        return [module]
    return [found for child in module.children() for found in _attentions(child)]


def _modifiers(attention: Attention, wiring: Wiring) -> dict[str, Modifier]:
    held = next((child for name, child in attention.named_children() if name == "modifiers"), None)
    children = dict(held.items()) if isinstance(held, nn.ModuleDict) else {}
    for attached in wiring.modifiers:
        if attached.name in children and not isinstance(children[attached.name], Modifier):
            raise ConfigError(
                f"modifiers.{attached.name} of {wiring.path} was replaced by {type(children[attached.name]).__name__}, "
                "which would never be called. Put a plugformer.Modifier there, or delete the entry."
            )
    return {name: child for name, child in children.items() if isinstance(child, Modifier)}
