"""Apply the agent's changes of membership, each at the end of the step that it names."""

import os

import torch.distributed as dist
from torch.optim import Optimizer

from thinwire.comm import membership
from thinwire.worker.agent_link import AgentLink, MembershipChange, tell_agent
from thinwire.worker.rank_folder import FIRST_LOCAL_RANK_VARIABLE
from thinwire.worker.steps import StepCounter


class MembershipFollower(StepCounter):
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._changes: list[MembershipChange] = []
        super().__init__()

    def step_ended(self, optimizer: Optimizer) -> None:
        counted = self.steps
        super().step_ended(optimizer)
        if self.steps == counted:
            return
        self._changes += self._link.receive()
        while self._changes and self._changes[0].after_step <= self.steps:
            change = self._changes.pop(0)
            if is_on_time := change.after_step == self.steps:
                _apply(change)
            tell_agent("membership", generation=change.generation, is_applied=is_on_time)


def _apply(change: MembershipChange) -> None:
    first = os.environ.get(FIRST_LOCAL_RANK_VARIABLE) or os.environ["LOCAL_RANK"]
    os.environ.update({**change.environment, FIRST_LOCAL_RANK_VARIABLE: first})
    store = dist.TCPStore(change.store_host, change.store_port)
    membership.current().change(change.generation, store, change.rank, change.weights)
