"""One bisection from start to verdict, with resumption and its report."""

import logging

from build_tools.shipping.bisection.journal import Journal
from build_tools.shipping.bisection.search import Candidate, Trial, UnconfirmedEndError
from build_tools.shipping.bisection.trial import Experiment
from build_tools.support.cache import exclusive
from build_tools.support.errors import ToolError
from build_tools.support.isolation import exit_on_signals, gpu, print_table

logger = logging.getLogger(__name__)

_GPU_SECONDS = 60


def bisect(experiment: Experiment[Candidate], *, restart: bool = False) -> Candidate:
    """Print the table of trials and return the first bad release or commit."""
    folder = experiment.folder
    with exclusive(folder / "lock", "bisection", "pass --reports DIR"), exit_on_signals():
        if restart:
            (folder / "trials.json").unlink(missing_ok=True)
        suspects = _search(experiment, Journal(folder / "trials.json", experiment.conditions(), experiment.parse))
    if len(suspects) > 1:
        raise ToolError(
            f"the first bad {experiment.noun} is one of {', '.join(map(str, suspects))}. "
            "All but the last were skipped: their logs say why."
        )
    return suspects[0]


def _search(experiment: Experiment[Candidate], journal: Journal[Candidate]) -> list[Candidate]:
    trials: list[Trial[Candidate]] = []
    gpu_baseline = gpu.used_memory()

    def attempt(version: Candidate) -> Trial[Candidate]:
        trial = journal.trials.get(version)
        origin = ", from the interrupted run" if trial else ""
        if trial is None:
            # Memory that the last trial still held would fail this one, and blame the wrong release.
            if held := gpu.wait_for_memory(gpu_baseline, _GPU_SECONDS):
                raise ToolError(f"{held >> 20} MiB of GPU memory did not come back. Free it, and run this again.")
            logger.info("%s: trying, log in %s", experiment.label(version), experiment.log(version))
            trial = experiment.attempt(version)
            journal.add(trial)
        logger.info("%s: %s%s", experiment.label(version), trial.verdict.value, origin)
        trials.append(trial)
        return trial

    try:
        suspects = experiment.search(attempt)
    except UnconfirmedEndError:
        journal.discard()
        raise
    except (KeyboardInterrupt, SystemExit):
        logger.info("Run the same command again to resume.")
        raise
    finally:
        if trials:
            _print_trials(experiment, trials)
    # The next run may follow an edit to the command's script, so only an unfinished one is remembered.
    journal.discard()
    return suspects


def _print_trials(experiment: Experiment[Candidate], trials: list[Trial[Candidate]]) -> None:
    order = experiment.in_order([trial.version for trial in trials])
    rows = [
        (str(number), str(trial.version), trial.verdict.value, f"{trial.seconds:.0f} s", trial.detail)
        for number, trial in sorted(enumerate(trials, 1), key=lambda pair: order.index(pair[1].version))
    ]
    print_table(("Trial", experiment.noun.title(), "Verdict", "Time", "Detail"), rows)
