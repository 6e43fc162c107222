"""Writing the model that is being trained as a checkpoint."""

from pathlib import Path

from plugformer.checkpoints.format import describe_checkpoint, write_described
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
    """Under FSDP, the ranks gather one tensor at a time, and the first adds it to the file."""
    description, tensors = describe_model(trainer), tensors_of(trainer.model)
    gathered = (whole(tensor.detach()) for tensor in tensors.values())
    try:
        if trainer.job.ranks.leads:
            write_described(folder, description, tensors, gathered)
    finally:
        for _ in gathered:  # even if the writing failed, or the other ranks would wait for ever
            pass
    refuse_unsaved_state(trainer, folder)


def describe_model(trainer: Trainer) -> Tree:
    """Every rank must ask. FSDP may gather in half precision, so the sample outputs come from a copy in float32."""
    model, registry, tensors = trainer.model, trainer.job.config.registry, tensors_of(trainer.model)
    if not trainer.job.ranks.sharded:
        return describe_checkpoint(model, registry) if trainer.job.ranks.leads else {}

    def copy() -> Model:
        on_host = streamed(model.spec, registry, lambda name: whole(tensors[name].detach()).to("cpu", copy=True))
        on_host.copy_settings_from(model)
        return on_host

    return describe_checkpoint(model, registry, copy)


def refuse_unsaved_state(trainer: Trainer, folder: Path) -> None:
    """Raises if a plugin's part has learnt something that is not among the weights.

    The check before training cannot see state that begins to matter only after many steps.
    """
    model, job = trainer.model, trainer.job
    doubtful = job.ranks.leads and not job.ranks.sharded and job.blueprint.uses_plugin_parts
    if doubtful and (fault := saving_fault(model, rebuild(model, job.config.registry))):
        raise PluginError(f"{fault}, so {folder} loads as another model than the one that was trained. {KEEP_STATE}")
