"""Give a library's many import paths, without a file for each."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def provide(name: str, **members: object) -> None:
    """Make `name` importable with these members, and its parents too."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        provide(parent, **{child: sys.modules[name]})
    vars(sys.modules[name]).update(members)
