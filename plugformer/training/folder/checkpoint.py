"""Writing the model that is being trained as a checkpoint."""

from pathlib import Path

from plugformer.checkpoints.format import describe_checkpoint, write_checkpoint, write_described
from plugformer.checkpoints.streaming import streamed
from plugformer.components.architectures import Model
from plugformer.components.weights import tensors_of
from plugformer.composition.spec import Tree
from plugformer.registry.errors import PluginError
from plugformer.training.checks import KEEP_STATE
from plugformer.training.devices.sharding import whole
from plugformer.training.trainer import Trainer
from plugformer.verify.round_trip import rebuild, saving_fault


def save_model(trainer: Trainer, folder: Path) -> None:
    """Raises, once the weights are written, if a plugin's part has learnt something that is not among them."""
    model, job, ranks = trainer.model, trainer.job, trainer.job.ranks
    if ranks.sharded:
        _save_shards(trainer, folder)
    elif ranks.leads:
        write_checkpoint(model, folder, job.config.registry)
        # The check before training cannot see state that begins to matter only after many steps.
        registry = job.config.registry
        if job.blueprint.uses_plugin_parts and (fault := saving_fault(model, rebuild(model, registry))):
            raise PluginError(
                f"{fault}, so {folder} loads as another model than the one that was trained. {KEEP_STATE}"
            )


def _save_shards(trainer: Trainer, folder: Path) -> None:
    """The ranks gather one tensor at a time, and the first adds it to the file."""
    description, tensors = _describe_shards(trainer), tensors_of(trainer.model)
    gathered = (whole(tensor.detach()) for tensor in tensors.values())
    try:
        if trainer.job.ranks.leads:
            write_described(folder, description, tensors, gathered)
    finally:
        for _ in gathered:  # even if the writing failed, or the other ranks would wait for ever
            pass


def _describe_shards(trainer: Trainer) -> Tree:
    """Every rank must ask. FSDP may gather in half precision, so the sample outputs come from a copy in float32."""
    model, registry, tensors = trainer.model, trainer.job.config.registry, tensors_of(trainer.model)

    def copy() -> Model:
        on_host = streamed(model.spec, registry, lambda name: whole(tensors[name].detach()).to("cpu", copy=True))
        on_host.copy_settings_from(model)
        return on_host

    return describe_checkpoint(model, registry, copy)
