"""The retry policy that all executors share."""

import pytest

from plugformer.composition.workspace import Workspace
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running.cells import Cell
from plugformer.sweeps.running.executor import run_with_retries
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.resources import Resources
from plugformer.sweeps.running.worker import Worker


class Scripted:
    """In each call the next group of `deaths` dies, and the cells after them do not start, as under joblib."""

    def __init__(self, deaths):
        self.deaths, self.calls = iter(deaths), []

    def run(self, cells, worker):
        self.calls.append(list(cells))
        died = next(self.deaths, [])
        for index in cells:
            if not died or index < min(died):
                worker.progress_files.post(index, 0.0)
                worker.progress_files.finish(index)
        return dict.fromkeys(died, "It died.")


@pytest.mark.parametrize(
    ("at_once", "deaths", "calls", "failed"),
    [
        (2, [], [[0, 1, 2, 3]], []),
        (2, [[1]], [[0, 1, 2, 3], [1], [2, 3]], []),
        (2, [[1], [1]], [[0, 1, 2, 3], [1], [2, 3]], [1]),
        (1, [[1]], [[0, 1, 2, 3], [2, 3]], [1]),
        (1, [[1, 2], [], [2]], [[0, 1, 2, 3], [1], [2], [3]], [2]),
    ],
)
def test_a_dead_run_is_tried_once_more_if_another_may_have_killed_it(tmp_path, at_once, deaths, calls, failed):
    cells = [Cell(str(index), [], tmp_path / str(index)) for index in range(4)]
    executor, progress_files = Scripted(deaths), ProgressFiles(tmp_path)
    run_with_retries(executor, cells, Worker(Workspace(), progress_files, Resources(at_once=at_once)))
    assert executor.calls == calls
    assert progress_files.finished() == {0, 1, 2, 3}
    assert [index for index, cell in enumerate(cells) if Outcome.read(cell.folder).error == "It died."] == failed
