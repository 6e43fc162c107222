"""A sweeper plugin that tries the ends and the middle of each interval, and writes down what it is told."""

import json
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class Bisecting(Sweeper):
    def __init__(self, direction, params):
        self.direction, self.params = direction, params or {}

    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
        self.folder = Path(config.hydra.sweep.dir)

    def sweep(self, arguments):
        texts, scores = [*(f"{key}={value}" for key, value in self.params.items()), *arguments], []
        for number in range(3):
            trial = [f"{o.get_key_element()}={_at(o, number)}" for o in OverridesParser.create().parse_overrides(texts)]
            scores.append(self.launcher.launch([trial], initial_job_idx=number)[0].return_value)
        (self.folder / "told.json").write_text(json.dumps({"direction": self.direction, "scores": scores}))


def _at(override, number):
    if override.is_interval_sweep():
        return override.value().start + number / 2 * (override.value().end - override.value().start)
    return list(override.sweep_string_iterator())[number]


node = {"_target_": f"{__name__}.Bisecting", "direction": "minimize", "params": None}
ConfigStore.instance().store("bisecting", node, group="hydra/sweeper")
