"""What the families with a mixture of experts have in common."""

from dataclasses import replace

from plugformer.components.experts.moe import Experts, MixtureOfExperts, Routing
from plugformer.plugins.huggingface.families.decoder import Decoder, in_layers, mlp_names
from plugformer.plugins.huggingface.family import Facts, Tree
from plugformer.plugins.huggingface.layouts import Place, Split

MATRICES = ("gate", "up", "down")


def expert_names(block: str, matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    each = {f"feedforward.experts.{a}": f"{block}.experts.*.{b}" for a, b in zip(MATRICES, matrices, strict=True)}
    return in_layers({"feedforward.router": f"{block}.gate", **each})


def has_experts(facts: Facts) -> bool:
    return isinstance(facts.feedforward, MixtureOfExperts) and isinstance(facts.feedforward.experts, Experts)


def routed(facts: Facts) -> tuple[Routing, int]:
    """The routing and the experts' hidden width in the first layer that has experts; placeholders if none has."""
    if not has_experts(layer := facts.first(has_experts)):
        return Routing(2, 1, "softmax", True, 1.0, 1, 1), facts.hidden
    return layer.feedforward.rule, layer.feedforward.experts.up.weight.shape[1]


class WithExperts(Decoder):
    @property
    def experts(self) -> int:
        return int(self.config["num_local_experts"])

    def is_sparse(self, index: int) -> bool:
        """Whether that layer has experts."""
        return True

    def mixture(self) -> Tree:
        """The options of `moe`.

        transformers adds its load-balancing loss only with `output_router_logits`. That loss is a mean over the layers
        and grows with the number of active experts, where ours is a sum over the layers and does not.
        """
        config = self.config
        sparse = sum(map(self.is_sparse, range(self.config["num_hidden_layers"])))
        weight = config.get("router_aux_loss_coef", 0.0) if config.get("output_router_logits") else 0.0
        return {
            "experts": self.experts,
            "active": config["num_experts_per_tok"],
            "hidden": config["intermediate_size"],
            "renormalize": True,
            "balance": weight * config["num_experts_per_tok"] / sparse,
        }

    def feedforward(self, index: int) -> Tree:
        return {"name": "moe", **self.mixture()} if self.is_sparse(index) else super().feedforward(index)

    def place(self, ours: str) -> Place:
        """Each expert is stored apart, or else as transformers holds them: all stacked, with gate and up joined."""
        place = super().place(ours)
        block, apart, _ = place.names[0].partition(".*.")
        if not apart:
            return place
        matrix = ours.split(".")[-2]
        whole = Place((f"{block}.{matrix}_proj",))
        if (part := MATRICES.index(matrix)) < 2 and self.gated:
            whole = Place((f"{block}.gate_up_proj",), Split((self.mixture()["hidden"],) * 2, axis=1), part)
        return replace(place, stacked=self.experts, otherwise=whole)

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        rule = routed(facts)[0]
        balance = sum(layer.feedforward.balance for layer in filter(has_experts, facts.layers))
        weight = {"router_aux_loss_coef": balance / rule.active} if balance else {}
        return super().describe(facts) | {"num_experts_per_tok": rule.active} | weight


class WithSigmoidRouting(WithExperts):
    """DeepSeek-V3's experts: sigmoid scores, group-limited routing, a bias on the choice, and shared experts."""

    names = {
        **Decoder.names,
        **expert_names("mlp"),
        **in_layers({"feedforward.choice_bias": "mlp.gate.e_score_correction_bias"}),
        **mlp_names("feedforward.shared", "mlp.shared_experts"),
    }

    def __init__(self, config: Tree, architecture: str, source: str) -> None:
        super().__init__(config, architecture, source)
        # One more layer is stored, for multi-token prediction, which only training uses.
        self.ignored += (rf"layers\.{config['num_hidden_layers']}\..*",)
        if not config["n_shared_experts"]:
            self.ignored += (r".*\.shared_experts\..*",)  # they are empty

    @property
    def experts(self) -> int:
        return int(self.config["n_routed_experts"])

    def is_sparse(self, index: int) -> bool:
        return bool(index >= self.config["first_k_dense_replace"])

    def mixture(self) -> Tree:
        config = self.config
        return super().mixture() | {
            "hidden": config["moe_intermediate_size"],
            "shared": config["n_shared_experts"],
            "routing": "sigmoid",
            "renormalize": bool(config["norm_topk_prob"]),
            "scale": config["routed_scaling_factor"],
            "groups": config["n_group"],
            "active_groups": config["topk_group"],
            "bias_rate": 0.0,  # the bias stays as it is, as in transformers
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        rule, hidden = routed(facts)
        sparse = facts.first(has_experts)
        config = {
            "n_routed_experts": rule.experts,
            "moe_intermediate_size": hidden,
            "n_shared_experts": sparse.option("feedforward", "shared", 0),
            "norm_topk_prob": rule.renormalize,
            "routed_scaling_factor": rule.scale,
            "n_group": rule.groups,
            "topk_group": rule.active_groups,
            "first_k_dense_replace": sparse.index if has_experts(sparse) else facts.depth,
            "num_nextn_predict_layers": 0,
        }
        return super().describe(facts) | cls.own_keys(config)
