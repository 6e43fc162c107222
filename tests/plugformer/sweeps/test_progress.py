import io

from rich.console import Console

from plugformer.sweeps.board import Board
from plugformer.sweeps.progress import Monitor
from plugformer.sweeps.worker import Cell


def test_the_time_remaining_follows_the_steps_done(tmp_path):
    cells = [Cell(f"[run] {i}", [], tmp_path / str(i), steps) for i, steps in enumerate((100, 200, 500))]
    board, screen = Board(tmp_path), io.StringIO()
    monitor = Monitor(cells, board, Console(file=screen, markup=False))
    monitor.started -= 600
    board.post(0, 0.0)
    board.finish(0, "it broke")
    board.post(1, 0.5)
    monitor.look()
    monitor.look()
    (line,) = screen.getvalue().splitlines()
    assert line.startswith("[1/3] [run] 0: failed: it broke (0:30:")  # a quarter took ten minutes
