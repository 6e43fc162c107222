"""The recurrent baselines that attention replaced, as drop-in token mixers."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Attention, Context, Shapes
from plugformer.registry.options import Count

State = tuple[Tensor, ...]
Step = Callable[[Tensor, State], State]


class Direction(nn.Module):
    """Runs a cell in one direction, with gates = input(x_t) + recurrent(h_{t-1})."""

    graph_safe = True

    def __init__(self, dim: int, hidden: int, gates: int) -> None:
        super().__init__()
        self.input = Linear(dim, gates * hidden, bias=True)
        self.recurrent = Linear(hidden, gates * hidden)

    def forward(
        self, x: Tensor, state: State, step: Step, mask: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, State]:
        outputs = []
        for t, inputs in enumerate(self.input(x).unbind(1)):
            if resets is not None:
                state = tuple(old.masked_fill(resets[:, t, None], 0) for old in state)
            update = step(inputs + self.recurrent(state[0]), state)
            if mask is not None:
                update = tuple(torch.where(mask[:, t, None], new, old) for new, old in zip(update, state, strict=True))
            state = update
            outputs.append(state[0])
        return torch.stack(outputs, 1), state


class Recurrent(Attention):
    """Runs a cell along each document. A bidirectional stack runs one each way and projects the pair."""

    uses = frozenset()
    extra_flops = 0  # its only matmuls are with its weights, which are counted anyway
    gates: int
    carried: tuple[str, ...]

    def __init__(self, dim: int, causal: bool, *, hidden: Count | None = None, bias: bool = False) -> None:
        super().__init__()
        self.hidden = hidden or dim
        self.forwards = Direction(dim, self.hidden, self.gates)
        self.backwards = None if causal else Direction(dim, self.hidden, self.gates)
        self.out = Linear(self.hidden * (1 if causal else 2), dim, bias, role="residual")

    @abstractmethod
    def step(self, gates: Tensor, state: State) -> State:
        """The next state, whose first tensor is the output."""

    def state(self) -> Shapes:
        return dict.fromkeys(self.carried, (self.hidden,))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        start = tuple(context.load().values())
        mixed, state = self.forwards(x, start, self.step, context.mask, context.starts)
        context.store(**dict(zip(self.carried, state, strict=True)))
        if self.backwards is not None:
            # Going backwards, the state resets on the column before each document's first token.
            mask = None if context.mask is None else context.mask.flip(1)
            ends = None if context.starts is None else context.starts.roll(-1, 1).flip(1)
            mixed = torch.cat([mixed, self.backwards(x.flip(1), start, self.step, mask, ends)[0].flip(1)], -1)
        out: Tensor = self.out(mixed)
        return out


class RNN(Recurrent):
    """Elman RNN: h_t = tanh(W x_t + U h_{t-1} + b) (Elman 1990).

    Maps [batch, length, dim] to the same shape, through an output projection. The state h is [batch, hidden].
    """

    graph_safe = True
    gates = 1
    carried = ("hidden",)

    def step(self, gates: Tensor, state: State) -> State:
        return (gates.tanh(),)


class LSTM(Recurrent):
    """LSTM with a forget gate (Hochreiter and Schmidhuber 1997; Gers et al. 2000).

        i, f, g, o = W x_t + U h_{t-1} + b
        c_t = sigmoid(f) c_{t-1} + sigmoid(i) tanh(g)
        h_t = sigmoid(o) tanh(c_t)

    Maps [batch, length, dim] to the same shape, through an output projection. h and c are each [batch, hidden].
    """

    graph_safe = True
    gates = 4
    carried = ("hidden", "cell")

    def step(self, gates: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell
