"""What a part of each kind must do. Import the classes from the top of the package, as in `plugformer.Pattern`.

`plugformer new-plugin NAME --kind KIND` writes a working example of any kind of model part.

## Constructors

The framework fills the parameters before the `*` by name, from what the kind provides. List only those that you need.
`norm` and `activation` arrive as factories: `norm(width)` makes the norm that the user chose. `layer` counts from 0,
and `depth` is the number of layers in its stack, whatever `loops` is.

The parameters after the `*` are options, which users set as `KIND.OPTION=VALUE`. They may be `bool`, `int`, `float`,
`str`, `Literal`, `None`, and unions, lists and tuples of those. `Count`, `Index`, `Positive`, `NonNegative`, `Rate`,
`Share` and `Annotated[..., Bounds(...)]` add a range. `**options` inherits the options of a base class. Raise
`ConfigError` to refuse a bad combination.

A norm or an activation is a plain `nn.Module`, whose `forward(x)` acts on the last axis. An activation that sets
`gated = True` defines `forward(gate, value)` instead. This norm is given `dim`, and has the option `norm.eps`:

```python
class MaxNorm(nn.Module):
    def __init__(self, dim: int, *, eps: plugformer.Positive = 1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x):
        return self.weight * x / (x.abs().amax(-1, keepdim=True) + self.eps)
```

## Weights

The model's `init` fills each `Linear`, `GroupedLinear` (one matrix for each expert) and `Table` (an embedding) after
construction, so use them for a fair comparison with the bundled parts. Pass `std=` to override the init, or set a
`Linear`'s `init_gain` to scale it. Any other parameter keeps what your constructor gave it, under a generator that is
seeded by the part's path. `seed=` governs the global generators of PyTorch, NumPy and `random`, and no other.
`plugformer describe` builds on the meta device, so a constructor must not read any tensor's values.

Call your layers, so that hooks and wrappers on them take effect. A fast path may read a layer's `weight` instead while
`plugformer.is_plain(layer)` is true.
"""
