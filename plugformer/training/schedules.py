"""Learning-rate schedules. Each follows a linear warm-up."""

import math
from typing import Annotated

from plugformer.registry.contracts.training import Schedule
from plugformer.registry.options import Bounds, Share

Floor = Annotated[float, Bounds(at_least=0, at_most=1)]


def rate_factor(schedule: Schedule, step: int, steps: int, warmup: int) -> float:
    return (step + 1) / (warmup + 1) if step < warmup else schedule.factor(step, steps, warmup)


class Trapezoid(Schedule):
    """Holds the peak, then falls in a line to `floor` x the peak over the last `decay` share of the steps."""

    def __init__(self, *, decay: Share = 0.6, floor: Floor = 0.0) -> None:
        self.decay, self.floor = decay, floor

    def factor(self, step: int, steps: int, warmup: int) -> float:
        return self.floor + (1 - self.floor) * min(1, (steps - step) / min(self.decay * steps, steps - warmup))


class Cosine(Schedule):
    """Half a cosine from the peak down to `floor` x the peak (Loshchilov and Hutter 2017)."""

    def __init__(self, *, floor: Floor = 0.1) -> None:
        self.floor = floor

    def factor(self, step: int, steps: int, warmup: int) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Constant(Schedule):
    """Holds the peak."""

    def factor(self, step: int, steps: int, warmup: int) -> float:
        return 1.0


class InverseSqrt(Schedule):
    """Falls as 1 / sqrt(step) from the end of the warm-up (Vaswani et al. 2017)."""

    def factor(self, step: int, steps: int, warmup: int) -> float:
        return math.sqrt((warmup + 1) / (step + 1))
