"""The two warnings, for each way in which a script comes by them."""

from collections import Counter, defaultdict

from thinwire.diagnose.finding import name_ranks, warning
from thinwire.health.checks.replicas.history import Comparison, History
from thinwire.health.readings import Alarm

_PUT_INSIDE = (
    "make them a part of the module that DistributedDataParallel wraps, or wrap theirs too"
)
_NOT_EXCHANGED = {
    "bypass": (
        "the forward pass goes around DistributedDataParallel, as `model.module(x)` does",
        "call the wrapper itself, as `model(x)`. Move the work of any other method into `forward`",
    ),
    "no-sync": (
        "every forward pass before the step ran under no_sync(), or went around the wrapper",
        "run each step's last forward and backward pass through the wrapper, outside no_sync()",
    ),
    "no-backward": (
        "the gradients come from torch.autograd.grad, which DistributedDataParallel does not see",
        "call loss.backward(), or all-reduce the gradients before the step",
    ),
    "no-pass": (
        "the passes went around the compressed model, ran under no_sync() or used autograd.grad",
        "call the wrapper itself, and end each step with a backward() outside no_sync()",
    ),
    "late": (
        "they were frozen, or not yet in the model, when DistributedDataParallel wrapped it",
        "wrap the model again after you unfreeze, add or replace layers",
    ),
    "stray": ("the optimizer has parameters that lie outside the wrapped model", _PUT_INSIDE),
    "beside": ("another model is wrapped, but this optimizer's is not", _PUT_INSIDE),
    "unwrapped": (
        "the model was never wrapped, so each rank trains alone",
        "wrap it in DistributedDataParallel and call the wrapper, or pass it to "
        "thinwire.compress(). Under Horovod, wrap the optimizer in hvd.DistributedOptimizer",
    ),
}
_NEVER_BROADCAST = {
    "horovod": (
        "the initial weights were never broadcast",
        "before the first step, and after loading any checkpoint, call "
        "hvd.broadcast_parameters(model.state_dict(), root_rank=0) and "
        "hvd.broadcast_optimizer_state(optimizer, root_rank=0)",
    ),
    "": (
        "the script averages gradients, but never broadcast the initial weights",
        "before the first step, call dist.broadcast(p.data, 0) for each parameter, or under "
        "Horovod hvd.broadcast_parameters(model.state_dict(), root_rank=0)",
    ),
}
_LOADED = (
    "some ranks loaded a checkpoint or initialised layers after the model was wrapped",
    "load the same checkpoint on every rank, or before wrapping, which copies rank 0's weights",
)
_RATES = (
    "the learning rate depends on the rank, as when a scheduler is stepped on one rank only, or "
    "ReduceLROnPlateau is given each rank's own loss",
    "step the scheduler on every rank, and all-reduce any metric that it is given",
)
_SKIPPED = (
    "each rank decides by itself whether to skip optimizer.step()",
    "all-reduce that decision, so that all ranks step or none does",
)
_JOINED_OR_SKIPPED = (
    "some ranks waited in hvd.join() while the others stepped on, or skipped optimizer.step()",
    "write `last = hvd.join()`, and then call hvd.broadcast_parameters(model.state_dict(), last) "
    "and hvd.broadcast_optimizer_state(optimizer, last). If the script skips steps, all-reduce "
    "that decision",
)


def not_exchanged(history: History) -> Alarm:
    first, local = history.unexchanged[0], history.local
    ranks = name_ranks(each.rank for each in history.unexchanged)
    count = f"{local['tensors']} parameters, such as" if local["tensors"] > 1 else "a parameter,"
    inference, fix = _NOT_EXCHANGED[history.cause]
    finding = warning(
        "gradients-not-exchanged",
        [
            f"{ranks}: different gradients for {count} {local['example']}",
            f"no exchange came before {local['steps']} of the steps{_at(history.unexchanged)}",
            "the ranks' weights now differ",
        ],
        headline=f"{ranks} step on gradients that no collective averaged, since step {first.step}",
        inference=inference,
        fix=fix,
    )
    return Alarm(finding, None, first.step)


def diverged(history: History) -> Alarm:
    apart, kind = history.apart, history.apart[0].facts["by"]
    # In a tie, the lowest rank's count as the right ones.
    usual = Counter(each.facts["weights"] for each in apart).most_common(1)[0][0]
    odd = [each for each in apart if each.facts["weights"] != usual]
    rest = [each for each in apart if each.facts["weights"] == usual]
    step = max(each.step for each in apart)
    seen = f"they differed before step {step}{_at(apart)}"
    evidence = [seen]
    advice: tuple[str | None, str | None] = (None, None)
    if history.together:
        evidence = [f"they agreed before step {max(e.step for e in history.together)}, and {seen}"]
    if history.unlike_steps:
        evidence += _by_rank(history.unlike_steps, "steps", "had taken {} steps")
        advice = _JOINED_OR_SKIPPED if kind == "horovod" else _SKIPPED
    elif not history.together:
        advice = _NEVER_BROADCAST.get(kind, _LOADED)
    elif history.unlike_rates:
        evidence += _by_rank(history.unlike_rates, "rates", "had the learning rate {}")
        advice = _RATES
    who, whom = (name_ranks(each.rank for each in some) for some in (odd, rest))
    headline = f"the weights of {who} differ from those of {whom}, at step {step}"
    finding = warning(
        "ranks-diverged", evidence, headline=headline, inference=advice[0], fix=advice[1]
    )
    return Alarm(finding, odd[0].rank, step)


def _at(everyone: Comparison) -> str:
    return f" at {line}" if (line := everyone[0].facts["line"]) else ""


def _by_rank(everyone: Comparison, fact: str, phrase: str) -> list[str]:
    holders = defaultdict(list)
    for each in everyone:
        holders[each.facts[fact]].append(each.rank)
    return [f"{name_ranks(ranks)} {phrase.format(value)}" for value, ranks in holders.items()][:4]
