"""Read `name` or `name:key=value,key=value`."""

import dataclasses

from thinwire.errors import UsageError
from thinwire.sync.methods import METHODS
from thinwire.sync.options import Method


def parse_method(spec: object) -> Method:
    if isinstance(spec, Method):
        return spec
    choices = f"choose from: {', '.join(METHODS)}"
    if spec is None:
        raise UsageError(f"a compression method is required; {choices}")
    if not isinstance(spec, str):
        raise UsageError(
            f"the method must be a spec such as 'dgc:density=0.001', or an instance from "
            f"thinwire.methods, not {spec!r}; {choices}"
        )
    name, _, settings = (part.strip() for part in spec.partition(":"))
    if name not in METHODS:
        raise UsageError(f"unknown method {name!r}; {choices}")

    ranges = {field.name: field.metadata["range"] for field in dataclasses.fields(METHODS[name])}
    known = f"choose from: {', '.join(ranges)}" if ranges else "it takes no options"
    options = {}
    for setting in settings.split(",") if settings else ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise UsageError(f"{name}: expected key=value, got {setting!r}; {known}")
        if key in options:
            raise UsageError(f"{name}: {key} is given twice in {spec!r}")
        options[key] = ranges[key].read(text) if key in ranges else text
    return METHODS[name](**options)
