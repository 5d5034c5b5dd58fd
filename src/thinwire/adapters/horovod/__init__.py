"""Horovod's PyTorch interface, on torch.distributed. Scripts import `.torch`."""

__version__ = "0.28.1"
"""The release whose interface this follows, since scripts compare it to choose their calls."""


def run(*_: object, **__: object) -> None:
    from thinwire.errors import UsageError

    raise UsageError(
        "horovod.run() is not supported; call the function from a script, and start that with "
        "`thinwire run --compat -n RANKS SCRIPT`"
    )
