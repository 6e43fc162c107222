"""Writing the model that is being trained as a checkpoint."""

from pathlib import Path

from plugformer.checkpoints.format import write_checkpoint
from plugformer.registry.errors import PluginError
from plugformer.training.checks import KEEP_STATE
from plugformer.training.devices.sharding import whole
from plugformer.training.trainer import Trainer
from plugformer.verify.round_trip import rebuild, saving_fault


def save_model(trainer: Trainer, folder: Path) -> None:
    """Raises, once the weights are written, if a plugin's part has learnt something that is not among them."""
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
    # The check before training cannot see state that begins to matter only after many steps.
    doubtful = ranks.leads and not ranks.sharded and job.blueprint.uses_plugin_parts
    if doubtful and (fault := saving_fault(model, rebuild(model, job.config.registry))):
        raise PluginError(f"{fault}, so {folder} loads as another model than the one that was trained. {KEEP_STATE}")
