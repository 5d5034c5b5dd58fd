"""What each rank runs: `thinwire run -m quality.ranks FOLDER TRIALS.json`."""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import thinwire
from quality.jobs import JOBS
from quality.results import Outcome, Trial
from quality.training import Run


def outcome_of(trial: Trial) -> Outcome:
    run, started = Run(trial.method, trial.seed), time.monotonic()
    try:
        loss = JOBS[trial.job].held_out_loss(run)
    except thinwire.UsageError as refusal:
        return Outcome(math.nan, math.nan, False, 0, str(refusal))
    seconds, stats = time.monotonic() - started, [wire.stats() for wire in run.wires]
    sent, dense = sum(each.bytes_sent for each in stats), sum(each.dense_bytes for each in stats)
    bits = torch.cat([p.detach().flatten() for net in run.nets for p in net.parameters()])
    everyone = _from_every_rank(bits).view(torch.int32)
    return Outcome(
        loss=float(_from_every_rank(torch.tensor([loss])).max()),
        fewer_bytes=dense / sent if sent else 1,
        has_same_weights=bool((everyone == everyone[0]).all()),
        seconds=seconds,
    )


def _from_every_rank(own: Tensor) -> Tensor:
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own)
    return torch.stack(rows)


def main(folder: Path, trials: list[Trial]) -> None:
    rank = thinwire.init().rank
    torch.set_num_threads(1)  # Sums, and so results, would otherwise depend on the cores.
    for number, trial in enumerate(trials, 1):
        outcome = outcome_of(trial)
        if rank == 0:
            trial.save(folder, outcome)
            print(
                f"{trial.ranks} ranks, {number} of {len(trials)}: {trial.job}, {trial.method}, "
                f"seed {trial.seed}: {outcome.refusal or f'{outcome.loss:.4f}'} "
                f"({outcome.seconds:.0f} s)",
                file=sys.stderr,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Trial(*each) for each in json.loads(Path(sys.argv[2]).read_text())])
