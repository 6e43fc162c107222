import io

from rich.console import Console

from plugformer.sweeps.running.cells import Cell
from plugformer.sweeps.running.progress import Monitor
from plugformer.sweeps.running.progress_files import ProgressFiles


def test_the_time_remaining_follows_the_steps_done(tmp_path):
    cells = [Cell(f"[run] {i}", [], tmp_path / str(i), steps) for i, steps in enumerate((100, 200, 500))]
    progress_files, screen = ProgressFiles(tmp_path), io.StringIO()
    monitor = Monitor(cells, progress_files, Console(file=screen, markup=False))
    monitor.started -= 600
    progress_files.post(0, 0.0)
    progress_files.finish(0, "it broke")
    progress_files.post(1, 0.5)
    monitor.update()
    monitor.update()
    (line,) = screen.getvalue().splitlines()
    assert line.startswith(
        f"[1/3] [run] 0: failed: it broke (see {cells[0].folder / 'result.json'}) (0:30:"
    )  # a quarter took ten minutes
