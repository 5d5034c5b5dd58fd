"""A whole comparison, over an emulated link or a real one."""

import functools
import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from thinwire import __version__
from thinwire.basics.locks import claim
from thinwire.bench import links
from thinwire.bench.compare import machines, site
from thinwire.bench.compare.crew import hired
from thinwire.bench.compare.outcome import Outcome
from thinwire.bench.compare.plan import Plan, Trial
from thinwire.bench.compare.session import carry_out
from thinwire.bench.compare.shelf import RUNS, Shelf, describe_method
from thinwire.bench.compare.summary import Summary
from thinwire.bench.compare.workloads import Workload
from thinwire.diagnose.secrets import redact
from thinwire.errors import ThinwireError
from thinwire.launch.options import Launch
from thinwire.terminal import say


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
            self._claim(stack)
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
            crew = stack.enter_context(
                hired(self.workload, site.seats_on(hosts, gpus), self.timeout)
            )
            settings = self._settings(where)
            shelf = Shelf(self.out, settings, methods)
            run = self._while_unedited(functools.partial(site.run_here, crew), settings, methods)
            return carry_out(self.plan, self.workload, shelf, run), f"{ranks} ranks over {setting}"

    def span(self, launch: Launch) -> tuple[Summary, str] | None:
        """Only node 0 gets the result."""
        each, count, methods = int(launch.nproc_per_node), launch.machines[1], self._methods()
        settings = self._settings({"number of ranks": [count, each]})
        with ExitStack() as stack:
            team = stack.enter_context(machines.joined(launch))
            team.agree_on(settings | {"methods": methods})
            crew = stack.enter_context(hired(self.workload, team.seats(), self.timeout))
            if team.node:
                team.follow(crew, self.out / RUNS)
                return None
            self._claim(stack)
            device = "gpu" if torch.cuda.device_count() else "cpu"
            shelf = Shelf(self.out, settings | {"link": team.names, "device": device}, methods)
            run = self._while_unedited(functools.partial(team.lead, crew), settings, methods)
            summary = carry_out(self.plan, self.workload, shelf, run)
            team.dismiss()
        return summary, f"{count * each} ranks on {count} machines; bytes counted at the interface"

    def _while_unedited(
        self, run: site.Runner, settings: Mapping[str, Any], methods: Mapping[str, list[str]]
    ) -> site.Runner:
        """Each run reads the files anew, but is stored under the digests from the start."""

        def checked(trial: Trial, folder: Path) -> Outcome:
            edited = [key for key, now in self.workload.settings().items() if now != settings[key]]
            if describe_method(trial.method) != methods[trial.method]:
                edited.append(f"codec of {trial.method}")
            if edited:
                raise ThinwireError(
                    f"the {edited[0]} has changed since the comparison began. Undo that to keep "
                    "the finished runs, and give the same command again"
                )
            return run(trial, folder)

        return checked

    def _methods(self) -> dict[str, list[str]]:
        return {spec: describe_method(spec) for spec in self.plan.rates}

    def _settings(self, where: Mapping[str, Any]) -> dict[str, Any]:
        # They are stored, and arguments may hold secrets. The digest tells those apart.
        title = self.workload.title
        command = [redact(title), hashlib.sha256(os.fsencode(title)).hexdigest()[:8]]
        return {"command": command, **self.workload.settings(), **where, "thinwire": __version__}

    def _claim(self, stack: ExitStack) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        stack.callback(claim(self.out).release)
