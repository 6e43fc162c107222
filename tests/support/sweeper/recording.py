"""A Hydra callback that writes down what it is shown, in the sweep's folder."""

import json
from pathlib import Path

from hydra.experimental.callback import Callback


class Recording(Callback):
    def on_multirun_start(self, config, **kwargs):
        _write(config, "start", list(config.hydra.overrides.task))

    def on_job_end(self, config, job_return, **kwargs):
        seen = {
            "task": list(config.hydra.overrides.task),
            "returned": job_return.overrides,
            "dirname": config.hydra.job.override_dirname,
            "norm": config.norm,
            "steps": config.train.steps,
        }
        _write(config, f"job-{config.hydra.job.num}", seen)

    def on_multirun_end(self, config, **kwargs):
        _write(config, "end", list(config.hydra.overrides.task))


def _write(config, name, seen):
    Path(config.hydra.sweep.dir, f"seen-{name}.json").write_text(json.dumps(seen))
