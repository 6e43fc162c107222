"""The three topologies."""

from plugformer.components.skeleton.model import Model
from plugformer.registry.contracts.parts import StackRole


class EncoderOnly(Model):
    """One bidirectional stack (BERT, Devlin et al. 2019)."""

    roles = (StackRole("encoder", causal=False),)


class DecoderOnly(Model):
    """One causal stack (GPT, Radford et al. 2018)."""

    roles = (StackRole("decoder", causal=True),)


class EncoderDecoder(Model):
    """A causal stack that also attends to a bidirectional one; they share the embedding (Vaswani et al. 2017)."""

    roles = (StackRole("encoder", causal=False), StackRole("decoder", causal=True, cross=True))
    start_token = 0
