"""Read a method from `name:key=value,...`, from `module:Class`, or from several with patterns."""

import re
from collections.abc import Mapping
from typing import Any

from thinwire.codecs.custom import Codec
from thinwire.errors import UsageError
from thinwire.sync.methods import METHODS
from thinwire.sync.methods.custom import Custom, build_codec, load_codec, parameters_of
from thinwire.sync.methods.options import Method, options_of
from thinwire.sync.methods.per_parameter import OTHERWISE, PerParameter

Spec = str | Method | Codec | Mapping[str, str | Method | Codec]

_CHOICES = f"choose from: {', '.join(METHODS)}"
_CLASS = re.compile(r"([\w.]+:[A-Za-z_][\w.]*)\s*(?::(.*))?", re.DOTALL)
_RULE = re.compile(r"([^:=]+)=(.*)", re.DOTALL)


def parse_method(spec: object) -> Method:
    """Check anything that `compress` takes as its method, and return the method that it names.

    Raises:
        UsageError: If it is wrong. The message lists the choices.
    """
    if isinstance(spec, str) and (";" in spec or _RULE.fullmatch(spec)):
        rules = rules_in(spec)
    elif isinstance(spec, Mapping):
        rules = list(spec.items())
    else:
        return _parse_one(spec)
    if not rules or not all(isinstance(pattern, str) for pattern, _ in rules):
        raise UsageError(f"methods by name look like {{'*.bias': 'dense', '*': 'int4'}}: {spec!r}")
    parsed = tuple((pattern, _parse_rule(pattern, each)) for pattern, each in rules)
    method = PerParameter(rules=parsed)
    return method.rules[0][1] if method.rules[0][0] == OTHERWISE else method


def family(spec: str) -> str:
    """Name a spec's method without its options: "dgc", a codec's class, or "mixed" for several.

    Saved state means the same only under the same family.
    """
    rules = rules_in(spec)
    if [pattern for pattern, _ in rules] != [OTHERWISE]:
        return PerParameter.name
    spec = rules[0][1]
    name = spec.partition(":")[0].strip()
    own = name not in METHODS and _CLASS.fullmatch(spec)
    return re.split("[.:]", own[1])[-1] if own else name


def families(spec: str) -> set[str]:
    return {family(each) for _, each in rules_in(spec)}


def rules_in(spec: str) -> list[tuple[str, str]]:
    """Split a spec into pairs of a pattern and a spec. "*" stands for all other parameters."""
    matches = [(_RULE.fullmatch(rule), rule) for rule in spec.split(";") if rule.strip()]
    return [(m[1].strip(), m[2].strip()) if m else (OTHERWISE, rule.strip()) for m, rule in matches]


def _parse_rule(pattern: str, spec: object) -> Method:
    try:
        return _parse_one(spec)
    except UsageError as error:
        if pattern == OTHERWISE:
            raise
        raise UsageError(
            f"{pattern}={spec} was read as a method for the parameters named {pattern!r}; options "
            f"are written NAME:KEY=VALUE,KEY=VALUE. Read that way, it fails with: {error}"
        ) from error


def _parse_one(spec: object) -> Method:
    if isinstance(spec, Method):
        return spec
    if isinstance(spec, Codec):
        return Custom(codec=spec)
    if not isinstance(spec, str):
        raise UsageError(
            f"the method must be a spec such as 'dgc:density=0.001', an instance from "
            f"thinwire.methods or an instance of thinwire.Codec, not {spec!r}; {_CHOICES}"
        )
    name, _, settings = (part.strip() for part in spec.partition(":"))
    if name in METHODS:
        return METHODS[name](**_options(METHODS[name], _settings(name, settings)))
    if not (own := _CLASS.fullmatch(spec.strip())):
        raise UsageError(f"unknown method {name!r}; {_CHOICES}; or package.module:Class")
    kind, given = load_codec(own[1]), _settings(own[1], own[2] or "")
    shared = [field.name for field in options_of(Custom) if field.name not in parameters_of(kind)]
    ours = {key: given.pop(key) for key in shared if key in given}
    return Custom(codec=build_codec(kind, given), **_options(Custom, ours))


def _settings(name: str, text: str) -> dict[str, str]:
    settings = {}
    for setting in text.split(",") if text else ():
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise UsageError(f"{name}: expected key=value, got {setting!r}; see `thinwire methods`")
        if key in settings:
            raise UsageError(f"{name}: {key} is given twice in {text!r}")
        settings[key] = value
    return settings


def _options(method: type[Method], settings: Mapping[str, str]) -> dict[str, Any]:
    ranges = {field.name: field.metadata["range"] for field in options_of(method)}
    return {
        key: ranges[key].read(text) if key in ranges else text for key, text in settings.items()
    }
