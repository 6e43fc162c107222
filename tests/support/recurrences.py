"""Random recurrences, their formula in whole matrices, and comparing two scans of one."""

import torch
import torch.nn.functional as F

import plugformer
from support import assert_close


def wide_recurrence(
    length, *, channels=False, writes=1, low_rank=False, delta=False, rows=2, heads=4, key_heads=2, keys=5, values=3
):
    """In float64."""
    query, key = (F.normalize(torch.randn(rows, key_heads, n * length, keys), dim=-1) for n in (1, writes))
    value, beta = torch.randn(rows, heads, writes * length, values), 2 * torch.rand(rows, heads, writes * length)
    log_decay = -0.2 * torch.rand(rows, heads, length, keys)
    r = F.normalize(torch.randn(rows, heads, length, keys), dim=-1)
    return plugformer.Recurrence(
        query,
        key,
        value,
        log_decay if channels else log_decay[..., 0],
        beta if delta else None,
        torch.randn(rows, heads, keys, values),
        (-torch.rand_like(r) * r, r) if low_rank else None,
    ).map(lambda _, tensor: tensor.double())


def by_matrices(queries, transitions, additions, state=None):
    """S = A S + B and then S^T q, for each token. Each argument is [length, ...], and so is the result."""
    outputs = []
    for query, transition, addition in zip(queries, transitions, additions, strict=True):
        state = addition if state is None else transition @ state + addition
        outputs.append((state * query[..., None]).sum(-2))
    return torch.stack(outputs)


def outer(column, row):
    return column[..., None] * row[..., None, :]


def after_delta_step(transition, addition, key, value, beta):
    """A and B of S = A S + B, once it is followed by S = (I - beta k k^T) S + beta k v^T."""
    step = torch.eye(key.shape[-1]) - outer(beta[..., None] * key, key)
    return step @ transition, step @ addition + outer(beta[..., None] * key, value)


def assert_same(compared, tolerance):
    for _, actual, expected in (*compared.results, *compared.gradients()):
        assert_close(actual, expected, tolerance)
