"""The private names of autograd's engine that a plain module's front end needs."""

from collections.abc import Callable

import torch


def at_end_of_outermost_pass(callback: Callable[[], None]) -> None:
    """From within a backward pass, which may be one that a reentrant checkpoint has started.

    If the pass fails, autograd drops the callback.
    """

    def at_end() -> None:
        # Only a pass that runs inside another's node still has a current node as it ends.
        if (node := torch._C._current_autograd_node()) is None:
            callback()
            return

        def after_node(*_: object) -> None:
            handle.remove()
            at_end_of_outermost_pass(callback)

        handle = node.register_hook(after_node)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)
