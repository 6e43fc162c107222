"""A scaling law, from lists of numbers or from a folder of runs."""

from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from plugformer.analysis.scaling_law import ScalingLaw, fit_law
from plugformer.registry.errors import InputError

RESAMPLES = 400


def fit_scaling_law(
    parameters: ArrayLike | str | PathLike[str],
    tokens: ArrayLike | None = None,
    losses: ArrayLike | None = None,
    *,
    where: str = "",
    metric: str | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> ScalingLaw:
    """Fit loss = E + A / parameters^alpha + B / tokens^beta to three lists, or to the completed runs in a folder.

    For a folder, `where` keeps the runs with those settings, as in "norm=rms", and `metric` replaces `val_loss`. Each
    size and budget counts at the best of the learning rates at which every seed trained to the end.
    """
    if not isinstance(parameters, str | PathLike):
        if tokens is None or losses is None or where or metric:
            raise InputError("Give parameters, tokens and losses, or else a folder, with which where and metric go.")
        return fit_law(parameters, tokens, losses, resamples, seed)
    if tokens is not None or losses is not None:
        raise InputError("A folder's runs have their own tokens and losses. Give the folder alone.")
    from plugformer.sweeps.analysis.law_points import law_points  # it needs SciPy, which is slow to import

    return fit_law(*law_points(Path(parameters).expanduser(), where, metric or "val_loss"), resamples, seed)
