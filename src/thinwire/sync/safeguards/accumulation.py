"""Keep an exchange's result out of the next one, when a script accumulates without `no_sync`."""

from thinwire.sync.context import Context
from thinwire.sync.params import Tensors
from thinwire.sync.torch_internals import times_modified


class Accumulation:
    """A result that is left in `.grad` comes back in the next bucket.

    All ranks have it already, so it can be taken out before the exchange and put back after.
    """

    def __init__(self, context: Context) -> None:
        self._params = context.params
        self._modified: list[int] | None = None

    def take_out(self, bucket: Tensors, *, is_exchanged: bool) -> None:
        for param, grad in bucket.items():
            if not is_exchanged:
                param.carried = None
            elif param.carried is not None:
                grad.sub_(param.carried)

    def put_back(self, bucket: Tensors) -> None:
        for param, grad in bucket.items():
            if param.carried is not None:
                grad.add_(param.carried)
                param.carried = None

    def note_exchange(self) -> None:
        self._modified = [times_modified(param.tensor) for param in self._params]

    def look_back(self) -> None:
        """Runs as the next backward pass begins."""
        if self._modified is None:
            return
        pairs, self._modified = zip(self._params, self._modified, strict=True), None
        for param in [param for param, count in pairs if times_modified(param.tensor) == count]:
            grad = param.flat_grad()
            param.carried = None if grad is None else grad.clone()
