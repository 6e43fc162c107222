"""Scans: the kernels behind `Context.scan`, for the recurrence of linear attention and state-space models."""

from collections.abc import Mapping

import torch
from torch import Tensor

from plugformer.components.fast_paths import allowed
from plugformer.components.kernels.chunked_scan import chunked_scan
from plugformer.components.kernels.single_writes import by_single_writes
from plugformer.registry.contracts.scan import SCAN_EXTRAS, Recurrence, Scan, scan_refusal
from plugformer.registry.errors import BackendError, ConfigError, PluginError, suggest


class Recurrent(Scan):
    """The recurrent form of a scan, one token at a time. Decoding uses it, and other scans are tested against it.

        S = decay S, or with a low-rank term S = decay S + p (r^T S)
        S = S + k v^T, or with the delta rule S = S + beta k (v - S^T k)^T, for each of the token's writes
        out = S^T q

    S is [batch, heads, key width, value width], and the output is [batch, heads, length, value width].
    """

    opts_in = SCAN_EXTRAS

    def preference(self, recurrence: Recurrence) -> float:
        return 0

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        state, writes, outputs = recurrence.state, recurrence.writes, []

        def as_rows(x: Tensor) -> tuple[Tensor, ...]:
            """One [batch, heads, 1, width] for each token or write."""
            x = x if x.shape[1] == state.shape[1] else x.repeat_interleave(state.shape[1] // x.shape[1], 1)
            return torch.split((x if x.ndim == 4 else x[..., None]).to(state.dtype), 1, 2)

        rows = {name: as_rows(x) for name, x in recurrence.tensors().items() if name not in ("state", "log_decay")}
        for t, decay in enumerate(as_rows(recurrence.log_decay.exp())):
            decayed = decay.mT * state
            state = decayed + rows["p"][t].mT @ (rows["r"][t] @ state) if "p" in rows else decayed
            for write in range(writes * t, writes * (t + 1)):
                key, value = rows["key"][write], rows["value"][write]
                state = state + key.mT @ (rows["beta"][write] * (value - key @ state) if "beta" in rows else value)
            outputs.append(rows["query"][t] @ state)
        return torch.cat(outputs, 2), state


class Chunked(Scan):
    """The chunkwise parallel form of a scan, on any device (Dao and Gu 2024; Yang et al. 2025).

    It gives the results of `recurrent` with matmuls over chunks of tokens, in float32 or better.
    """

    opts_in = SCAN_EXTRAS

    def preference(self, recurrence: Recurrence) -> float:
        return 10

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        return by_single_writes(chunked_scan, recurrence)


def prepared(given: Recurrence, mask: Tensor | None, starts: Tensor | None, path: str) -> Recurrence:
    """With the types that the contract promises, and with padding and documents worked into its tensors."""
    if (fault := _fault(given, starts if mask is None else mask)) is not None:
        raise PluginError(f"{path} gives context.scan {fault}.")
    dtype = torch.promote_types(given.value.dtype, torch.float32)

    def filled(x: Tensor, where: Tensor | None, value: float) -> Tensor:
        """Unlike `masked_fill`, this keeps x's layout in memory, which has tokens before heads."""
        if where is None:
            return x
        return torch.where(where[:, None, :, None] if x.ndim == 4 else where[:, None], value, x)

    padding = None if mask is None else ~mask
    padded_writes = padding if padding is None or given.writes == 1 else padding.repeat_interleave(given.writes, 1)

    def prepare(name: str, x: Tensor) -> Tensor:
        if name == "key":
            return filled(x, padded_writes, 0)
        if name in ("log_decay", "p", "r"):
            return filled(filled(x.to(dtype), padding, 0), starts, -torch.inf if name == "log_decay" else 0)
        return x if name in ("query", "value") else x.to(dtype)

    return given.map(prepare)


def _fault(given: Recurrence, columns: Tensor | None) -> str | None:
    """What is wrong with its types or shapes. `columns` is [batch, length], if it must line up with the tokens."""
    if given.low_rank is not None and not (isinstance(given.low_rank, (tuple, list)) and len(given.low_rank) == 2):
        return "a low_rank that is not a pair of tensors, (p, r)"
    tensors = given.tensors()
    required = ("query", "key", "value", "log_decay", "state", *(("p", "r") if given.low_rank else ()))
    for name, tensor in (dict.fromkeys(required) | tensors).items():
        if not isinstance(tensor, Tensor):
            return f"a {name} of type {type(tensor).__name__}, and not a tensor"
        if name in ("query", "key", "value") and (tensor.ndim != 4 or 0 in tensor.shape[1:3]):
            return f"a {name} of shape {list(tensor.shape)}, and not [batch, heads, length, width]"
    batch, key_heads, length, key_width = given.query.shape
    _, heads, _, value_width = given.value.shape
    if columns is not None and length != columns.shape[1]:
        return f"{length} queries for {columns.shape[1]} tokens. For more writes, lengthen only key, value and beta"
    if (writes := given.key.shape[2]) % length:
        return f"{writes} keys for {length} queries, and not the same number for each"
    if heads % key_heads:
        return f"{key_heads} key heads, which do not divide its {heads} heads"
    by_channel = (batch, heads, length, key_width)
    wanted = {
        "query": given.query.shape,
        "key": (batch, key_heads, writes, key_width),
        "value": (batch, heads, writes, value_width),
        "log_decay": by_channel if given.log_decay.ndim >= 4 else by_channel[:3],
        "beta": (batch, heads, writes),
        "state": (batch, heads, key_width, value_width),
        "p": by_channel,
        "r": by_channel,
    }
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name]:
            return f"a {name} of shape {list(tensor.shape)}, and not {list(wanted[name])}"
    return None


def choose_scan(scans: Mapping[str, Scan], asked: str, recurrence: Recurrence, path: str) -> str:
    """The name of the scan to run. One token always takes `recurrent`, so that a decoding step can be replayed."""
    if asked != "auto" and asked not in scans:
        raise ConfigError(f"{path} asks for kernel={asked}, and no scan has that name. {suggest(asked, scans)}")
    if recurrence.query.shape[2] == 1:
        return "recurrent"
    if asked != "auto":
        if (reason := scan_refusal(scans[asked], recurrence)) is not None:
            raise BackendError(f"kernel={asked} cannot serve {path}: {reason}")
        return asked
    best = "recurrent"
    for name, scan in scans.items():  # torch.compile cannot trace max() with a key
        able = scan_refusal(scan, recurrence) is None and allowed(f"kernel={name}")
        if able and scan.preference(recurrence) > scans[best].preference(recurrence):
            best = name
    return best
