"""How far a run has come, and what is due."""

from thinwire.recipes.task import Task


class Progress:
    """It follows from the step and the loader alone, so a machine that joins finds the same."""

    def __init__(self, task: Task, step: int) -> None:
        self._task, self.step = task, step
        self._epochs = task.epochs.finished if task.epochs else 0
        """Those that have been evaluated."""

    @property
    def done(self) -> int:
        """The steps that the present ranks would have taken to come this far."""
        return self._task.epochs.steps_done if self._task.epochs else self.step

    @property
    def last(self) -> int | None:
        """The last step, if the ranks stay as they are."""
        task, ends = self._task, [self._task.last_step]
        if task.epochs and task.last_epoch:
            ends.append(self.step + task.epochs.steps_until(task.last_epoch) - self.done)
        return min((each for each in ends if each is not None), default=None)

    @property
    def ends_epoch(self) -> bool:
        return self._task.epochs is not None and self._task.epochs.finished > self._epochs

    @property
    def is_evaluation_due(self) -> bool:
        every, last = self._task.evaluate_every, self._task.last_step
        return self.ends_epoch or self.step == last or bool(every and self.step % every == 0)

    @property
    def is_over(self) -> bool:
        task = self._task
        return bool(
            (task.last_step and self.step >= task.last_step)
            or (task.last_epoch and self._epochs >= task.last_epoch)
            or (task.schedule and task.schedule.is_over())
        )

    @property
    def why_over(self) -> str:
        """Empty if the run goes on, or if its recipe does not say."""
        return self._task.why_over(self.step) if self._task.why_over and self.is_over else ""

    def note_evaluation(self) -> int | None:
        """Returns the epoch that it ends, counted from 1, if it ends one."""
        if not (self._task.epochs and self.ends_epoch):
            return None
        self._epochs = self._task.epochs.finished
        return self._epochs
