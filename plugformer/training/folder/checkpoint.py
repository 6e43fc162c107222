"""Writing the model that is being trained as a checkpoint."""

import warnings
from pathlib import Path

from plugformer.checkpoints.format import write_checkpoint
from plugformer.registry.errors import PluginWarning
from plugformer.training.checks import uses_plugin_parts
from plugformer.training.devices.parallel import whole
from plugformer.training.trainer import Trainer
from plugformer.verify.round_trip import rebuild, saving_fault

LOADS_AS_ANOTHER = "so the checkpoint loads as another model than the one that was scored."


def save_model(trainer: Trainer, folder: Path) -> None:
    model, job, ranks = trainer.model, trainer.job, trainer.job.ranks
    if ranks.sharded:
        gathered = ((key, whole(tensor)) for key, tensor in model.state_dict().items())
        weights = {key: tensor.cpu() for key, tensor in gathered if ranks.leads}
        if ranks.leads:
            model = job.blueprint.outline()
            model.load_state_dict(weights, assign=True)
            model.copy_settings_from(trainer.model)
    if ranks.leads:
        write_checkpoint(model, folder, job.config.registry)


def prove_checkpoint(trainer: Trainer) -> list[str]:
    """Notes, if a plugin has learnt something that is not in the state_dict. The run's figures stand all the same."""
    job, model = trainer.job, trainer.model
    doubtful = job.ranks.leads and not job.ranks.sharded and uses_plugin_parts(job)
    if not (doubtful and (fault := saving_fault(model, rebuild(model, job.config.registry)))):
        return []
    warnings.warn(f"{fault}, {LOADS_AS_ANOTHER}", PluginWarning, stacklevel=2)
    return [f"Warning: {fault}, {LOADS_AS_ANOTHER}"]
