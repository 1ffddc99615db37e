"""A progress bar in PyMC's style, for work that turns out to be long."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pymc.progress_bar import default_progress_theme
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_bridge.core.density import Array, LogDensity

_QUIET_SECONDS = 1.5


@contextmanager
def progress(density: LogDensity, title: str, enabled: bool) -> Iterator[None]:
    """Count the evaluations of `density` on screen. How many it will take is not known."""
    bar = Progress(
        TextColumn(title),
        BarColumn(),
        TextColumn("{task.completed:,} evaluations"),
        TimeElapsedColumn(),
        console=Console(theme=default_progress_theme),
        transient=True,
    )
    task, batch, start = bar.add_task(title, total=None), density.batch, time.perf_counter()

    def counted(points: Array, gradient: bool) -> tuple[Array, Array]:
        if enabled and time.perf_counter() - start > _QUIET_SECONDS:
            bar.start()
            bar.update(task, completed=density.calls)
        return batch(points, gradient)

    density.batch = counted
    try:
        yield
    finally:
        density.batch = batch
        if bar.live.is_started:
            bar.stop()
