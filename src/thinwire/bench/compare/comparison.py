"""A whole comparison, over an emulated link or a real one."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from thinwire import __version__
from thinwire.basics.locks import claim
from thinwire.basics.run_folders import make_run_folder
from thinwire.bench import links
from thinwire.bench.compare import machines, site
from thinwire.bench.compare.crew import hired
from thinwire.bench.compare.inputs import NO_RECORD, Inputs
from thinwire.bench.compare.outcome import Outcome, failed
from thinwire.bench.compare.plan import Plan, Trial
from thinwire.bench.compare.report import OWN_FILES
from thinwire.bench.compare.session import carry_out
from thinwire.bench.compare.shelf import RUNS, Shelf, describe_method
from thinwire.bench.compare.summary import Summary
from thinwire.bench.compare.workloads import Workload
from thinwire.data.cache.libraries import thinwire_digest
from thinwire.diagnose.secrets import redact
from thinwire.errors import ThinwireError
from thinwire.launch.options import Launch
from thinwire.terminal import say

_EDITED = (
    "{} has changed since the comparison began. Undo that to keep the finished runs, and give the "
    "same command again"
)
_INHERITED = (
    "it loaded {}, in which an earlier run saved its trained model. Delete that, and let the "
    "script save in a folder that you pass as {{dir}}"
)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Each way to carry it out gives the summary, and a line that says where it was made."""

    plan: Plan
    workload: Workload
    out: Path
    timeout: float | None

    def emulate(self, ranks: int, link: str | None, delay: str | None) -> tuple[Summary, str]:
        rate, seconds = None if link is None else links.parse_rate(link), links.parse_delay(delay)
        methods, gpus = self._methods(), site.gpus_for(ranks)
        if torch.cuda.device_count() and not gpus:
            say(f"there are fewer GPUs than the {ranks} ranks, so they use the CPU", "warning")
        with ExitStack() as stack:
            inputs = self._open(stack, 0)
            try:
                hosts = stack.enter_context(links.emulated(ranks, rate, seconds))
                setting = f"{links.describe(link, delay)}, emulated; bytes counted at the interface"
            except links.CannotEmulate as error:
                if rate or seconds:
                    advice = "Without --link and --delay, the comparison runs on loopback"
                    raise ThinwireError(
                        f"links cannot be emulated here: {error}. {advice}"
                    ) from None
                say(f"{error}; running on loopback, and counting payloads", "warning")
                hosts, setting = links.on_loopback(ranks), "loopback; bytes are payloads"
            where = {
                "number of ranks": ranks,
                "link": [rate, seconds] if hosts[0].holder else "loopback",
                "device": "gpu" if gpus else "cpu",
            }
            seats = site.seats_on(hosts, gpus)
            crew = stack.enter_context(
                hired(self.workload, seats, self.timeout, trace=inputs.trace)
            )
            settings = self._settings(where)
            shelf = Shelf(self.out, settings, methods, functools.partial(_changes, inputs, []))
            run = self._reviewed(functools.partial(site.run_here, crew), inputs, settings, methods)
            return carry_out(self.plan, self.workload, shelf, run), f"{ranks} ranks over {setting}"

    def span(self, launch: Launch) -> tuple[Summary, str] | None:
        """Only node 0 gets the result."""
        each, count, methods = int(launch.nproc_per_node), launch.machines[1], self._methods()
        settings = self._settings({"number of ranks": [count, each]})
        with ExitStack() as stack:
            team = stack.enter_context(machines.joined(launch, settings | {"methods": methods}))
            inputs = self._open(stack, team.node)
            seats, elsewhere = team.seats(), team.gather(inputs.changes)
            crew = stack.enter_context(
                hired(self.workload, seats, self.timeout, trace=inputs.trace)
            )
            if team.node:
                team.follow(crew, self.out / RUNS, functools.partial(_objection, inputs))
                return None
            device = "gpu" if torch.cuda.device_count() else "cpu"
            where = {"link": team.names, "device": device}
            changes = functools.partial(_changes, inputs, elsewhere)
            shelf = Shelf(self.out, settings | where, methods, changes)
            run = self._reviewed(functools.partial(team.lead, crew), inputs, settings, methods)
            summary = carry_out(self.plan, self.workload, shelf, run)
            team.dismiss()
        return summary, f"{count * each} ranks on {count} machines; bytes counted at the interface"

    def _reviewed(
        self,
        run: site.Runner,
        inputs: Inputs,
        settings: Mapping[str, Any],
        methods: Mapping[str, list[str]],
    ) -> site.Runner:
        """Each run reads the files anew, and all in one report must have read the same."""

        def checked(trial: Trial, folder: Path) -> Outcome:
            result = run(trial, folder)
            inherited = inputs.note_run(folder)
            edited = [
                f"the {key}" for key, now in self._settings({}).items() if now != settings[key]
            ]
            if describe_method(trial.method) != methods[trial.method]:
                edited.append(f"the codec of {trial.method}")
            if change := next(iter(edited), None) or inputs.edited():
                raise ThinwireError(_EDITED.format(change))
            return failed(_INHERITED.format(inherited)) if inherited else result

        return checked

    def _methods(self) -> dict[str, list[str]]:
        return {spec: describe_method(spec) for spec in self.plan.rates}

    def _settings(self, where: Mapping[str, Any]) -> dict[str, Any]:
        # They are stored, and arguments may hold secrets. The digest tells those apart.
        title = self.workload.title
        command = [redact(title), hashlib.sha256(os.fsencode(title)).hexdigest()[:8]]
        ours = {"thinwire": __version__, "source of thinwire": thinwire_digest()}
        return {"command": command, **self.workload.settings(), **where, **ours}

    def _open(self, stack: ExitStack, node: int) -> Inputs:
        make_run_folder(self.out, (RUNS, *OWN_FILES, ".*"))
        # The output folder may be one of the user's own, which is left as it is.
        make_run_folder(self.out / RUNS, ("*-seed*", ".*"))
        if not node:  # The others may share its disk.
            stack.callback(claim(self.out).release)
        inputs = Inputs(self.out, node, self.workload)
        stack.callback(inputs.note_interrupted_run)
        return inputs


def _changes(
    inputs: Inputs, elsewhere: Sequence[Mapping[str, str | None]], folder: Path
) -> str | None:
    """What has changed on any machine. If nothing has, the run will be in the report."""
    for node, changes in enumerate([inputs.changes, *elsewhere]):
        if change := changes.get(folder.name, NO_RECORD):
            return f"{change} on node {node}" if node else change
    inputs.rely_on(folder)
    return None


def _objection(inputs: Inputs, folder: Path) -> str | None:
    if inherited := inputs.note_run(folder):
        return _INHERITED.format(inherited)
    return (change := inputs.edited()) and _EDITED.format(change)
