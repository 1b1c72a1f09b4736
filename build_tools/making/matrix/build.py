"""From wheels.toml to its lock and its wheels."""

from pathlib import Path

from build_tools.fetch.store import Store
from build_tools.making.extension.build import check_tools
from build_tools.making.matrix.cells import read_cells, refuse, shard
from build_tools.making.matrix.planning import MatrixPlan
from build_tools.making.matrix.run import Outcome, Run
from build_tools.support.console import log
from build_tools.support.errors import ToolError
from build_tools.support.scratch import scratch_folder

_INSIDE = "holds {}, so every run would change it. Keep that outside of the source."


def build_matrix(
    file: Path, out: Path, *, locked: bool, part: tuple[int, int] = (1, 1), lock_only: bool = False
) -> list[Outcome]:
    """The outcomes of that part's cells, in the file's order. There are none with `lock_only`."""
    cells, store = read_cells(file), Store()
    written = [file.with_suffix(".lock"), *[out] * (out.name != "dist")]  # A source's copy leaves out its dist/.
    folders = {cell.source: cell.path.resolve() for cell in cells if cell.path}
    inside = ((source, path) for source in folders for path in written if folders[source] in path.resolve().parents)
    refuse(file, [f"{source} {_INSIDE.format(path)}" for source, path in inside])
    check_tools()
    only_writes_lock = lock_only and not locked
    mine = cells if only_writes_lock else shard(cells, *part)
    with scratch_folder() as folder:
        plan = MatrixPlan(file, cells, locked, store, folder)
        plan.settle(mine)
        run = Run(plan, cells, mine, out, store)
        work = [f"  {step} {cell.name}" for cell in run.order if (step := run.work_for(cell))]
        log.info(
            "Cells: %d in all, %d for this run, %d done before.", len(cells), len(mine), len(run.order) - len(work)
        )
        if work:
            log.info("To do, unless one wheel serves several:\n%s", "\n".join(work))
        if only_writes_lock:
            run.complete_lock()
        if lock_only:
            errors = {cell: each.error for cell, each in run.outcomes.items() if each.error} | plan.failures
            if failures := "".join(f"\n  {cell.name}: {error}" for cell, error in errors.items()):
                raise ToolError(f"these could not be locked:{failures}")
            return []
        run.run()
    return list(run.outcomes.values())
