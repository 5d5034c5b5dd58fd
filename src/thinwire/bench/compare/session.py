"""Go through a plan, making the runs that are not on the shelf."""

from collections.abc import Iterator

from thinwire.bench.compare.outcome import Outcome
from thinwire.bench.compare.plan import Plan, Trial
from thinwire.bench.compare.shelf import Shelf
from thinwire.bench.compare.site import Runner
from thinwire.bench.compare.summary import Summary
from thinwire.bench.compare.tables import score_style
from thinwire.bench.compare.workloads import Workload
from thinwire.terminal import in_bytes, say


def carry_out(plan: Plan, workload: Workload, shelf: Shelf, run: Runner) -> Summary:
    outcomes: dict[Trial, Outcome] = {}
    summary = Summary(plan=plan, outcomes=outcomes, maximize=workload.maximize)
    if changed := shelf.other_settings():
        say(f"earlier runs with another {' or '.join(sorted(changed))} are kept, but not used")
    for number, trial in enumerate(_trials(summary), 1):
        heading = f"[{number}/{plan.size}] {trial}"
        if outcome := shelf.load(trial):
            heading += " (kept)"
        else:
            say(f"{heading} ...")
            outcome = run(trial, shelf.cleared_folder(trial))
            shelf.store(trial, outcome)
        outcomes[trial] = outcome
        if outcome.status == "finished":
            end, score = outcome.curve[-1], format(outcome.score, score_style(outcome.score))
            cost = f"{end.seconds:.1f} s, {in_bytes(end.bytes)}"
            say(f"{heading}: {workload.score_name} {score}, {cost}")
        else:
            logs = shelf.folder(trial)
            say(f"{heading} {outcome.status}: {outcome.reason}. Logs: {logs}", "warning")
    return summary


def _trials(summary: Summary) -> Iterator[Trial]:
    """Methods take turns, so that a change in the machine's speed favours none."""
    plan = summary.plan
    for seed in plan.seeds:
        for method, rates in plan.rates.items():
            for lr in rates if seed in plan.tuning_seeds else [summary.best_rate(method)]:
                yield Trial(method, seed, lr)
