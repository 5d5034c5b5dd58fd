"""Several exchanges in one model, each for its own parameters."""

import dataclasses
from collections.abc import Iterator, Sequence

from thinwire.errors import UsageError
from thinwire.sync.costs import Collective
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Pipeline, Stages
from thinwire.sync.slots import Bucket


class Routed(Exchange):
    def __init__(self, site: Site, routes: Sequence[Exchange]) -> None:
        clips = {route.clip for route in routes if route.clip}
        if len(clips) > 1:
            raise UsageError(f"clip limits the whole model's norm, so give it one value: {clips}")
        super().__init__(site, clip=clips.pop() if clips else None)
        self._routes = routes
        self._route_of = {slot: route for route in routes for slot in route.site.slots}
        self.sets_results_aside = any(route.sets_results_aside for route in routes)
        self.runs_users_code = any(route.runs_users_code for route in routes)
        self.follows_steps = any(route.follows_steps for route in routes)
        self._note_collective()

    def begin(self, step: Step) -> None:
        for route in self._routes:
            route.begin(step)
        self._note_collective()

    def run(self, bucket: Bucket, step: Step) -> Stages:
        if self.clip:  # Not every exchange would apply it.
            for grad in bucket.grads.values():
                grad.mul_(step.shrink)
            step = dataclasses.replace(step, shrink=1.0)
        together = Pipeline()
        for route, share in self._shares(bucket):
            together.add(route.run(share, step))
        yield from together.as_one()

    def deliver(self, bucket: Bucket, step: Step) -> None:
        for route, share in self._shares(bucket):
            route.deliver(share, step)

    def retire(self) -> None:
        for route in self._routes:
            route.retire()

    def _shares(self, bucket: Bucket) -> Iterator[tuple[Exchange, Bucket]]:
        for route in self._routes:
            grads = {s: grad for s, grad in bucket.grads.items() if self._route_of[s] is route}
            if grads:
                yield route, Bucket(bucket.buffer, grads)

    def _note_collective(self) -> None:
        used: set[Collective] = {route.collective for route in self._routes}
        self.collective = used.pop() if len(used) == 1 else "mixed"
