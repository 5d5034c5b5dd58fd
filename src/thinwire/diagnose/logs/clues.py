"""What one event says about the cause: the rules' verdict, and cases that need more than text."""

import re
import sys
from dataclasses import dataclass

from thinwire.diagnose.causes import CAUSES, NO_FAILURE, NO_KNOWN_CAUSE, RULES, Rule, Strength
from thinwire.diagnose.frames import Frame
from thinwire.diagnose.logs.events import Event

_NAN_LOSS = re.compile(r"loss\w{0,20}['\"]?[\s:=(]{1,6}(?:tensor\()?-?(?:nan|inf)\b", re.IGNORECASE)
_FINITE_LOSS = re.compile(r"loss\w{0,20}['\"]?[\s:=(]{1,6}(?:tensor\()?-?\d", re.IGNORECASE)
_IMPORTED_FROM = re.compile(
    r"from (?:partially initialized module )?'(\w{1,80})[\w.]{0,200}'.{0,60}\(([^()]{1,500}\.py)\)"
)
_LACKS = re.compile(r"module '(\w{1,80})' has no attribute")
_EFFECTS_OF_SHADOWING = ("module-shadowing", *CAUSES["module-shadowing"].explains)
_WELL_KNOWN = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "numpy", "datasets", "transformers", "tokenizers"),
    *("accelerate", "evaluate", "lightning", "wandb", "tensorboard", "yaml", "cv2", "pandas"),
    *("scipy", "sklearn", "matplotlib", "tqdm", "timm", "clip", "peft", "triton", "deepspeed"),
    *("diffusers", "gym", "gymnasium", "requests", "onnx", "whisper", "apex", "horovod"),
}


@dataclass(frozen=True)
class Clue:
    event: Event
    cause: str
    strength: Strength


def clue_from(event: Event) -> Clue | None:
    text = "\n".join(["", event.text, *event.body, ""]).lower()
    frames = [f"{frame.path} in {frame.function}".lower() for frame in event.stack]
    matched = [rule for rule in RULES if rule.matches(text, frames)]
    harmless = [rule for rule in matched if rule.cause == NO_FAILURE]
    if any(rule.frame or event.kind != "exception" for rule in harmless):
        return None
    matched = [rule for rule in matched if rule.cause != NO_FAILURE]
    is_about_names = all(rule.cause in _EFFECTS_OF_SHADOWING for rule in matched)
    if event.kind == "exception" and is_about_names and _is_shadowed(event):
        return Clue(event, "module-shadowing", Strength.SIGN)
    if matched:
        best = _best(matched)
        return Clue(event, best.cause, best.strength)
    if event.kind != "exception":
        return Clue(event, "nan-loss", Strength.HINT) if _NAN_LOSS.search(event.text) else None
    if _is_api_mismatch(event):
        return Clue(event, "package-version-mismatch", Strength.SIGN)
    return Clue(event, NO_KNOWN_CAUSE, Strength.UNEXPLAINED)


def has_recovered(clue: Clue, quiet: int, last_ordinary: str) -> bool:
    """Whether a loss that was logged as NaN is a number again in the log's last ordinary line."""
    was_logged = clue.cause == "nan-loss" and clue.event.kind != "exception"
    return (
        was_logged
        and quiet > clue.event.ordinary_before
        and bool(_FINITE_LOSS.search(last_ordinary))
    )


def _best(matched: list[Rule]) -> Rule:
    signs = [rule for rule in matched if rule.strength == Strength.SIGN]
    effects = {effect for rule in signs for effect in CAUSES[rule.cause].explains}
    return max(
        matched, key=lambda rule: (rule.strength, rule.cause not in effects, rule.specificity)
    )


def _is_shadowed(event: Event) -> bool:
    """Whether a well-known module was loaded from among the user's own files."""
    if match := _IMPORTED_FROM.search(event.text):
        source = Frame(match[2].replace("\\", "/"), 0, "")
        if match[1] in _WELL_KNOWN and not source.is_library:
            return True
    lacking = _LACKS.search(event.text)
    for caller, frame in zip([None, *event.stack], event.stack, strict=False):
        name = frame.path.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2]
        if name in _WELL_KNOWN and frame.function == "<module>" and not frame.is_library:
            imported_by_library = caller and caller.is_library and f" {name}" in caller.code
            if imported_by_library or (lacking and lacking[1] == name):
                return True
    # Python's own modules do not lose their best-known names between versions.
    return bool(lacking and lacking[1] in ("random", "logging", "types", "enum", "queue", "copy"))


def _is_api_mismatch(event: Event) -> bool:
    """One installed package called another with an argument or name that it does not have."""
    misfit = "unexpected keyword argument" in event.text or bool(_LACKS.search(event.text))
    forwards = ("_call_impl", "__call__", "_wrapped_call_impl", "wrapper", "decorate_context")
    last = event.stack[-1] if event.stack else None
    return misfit and last is not None and last.is_library and last.function not in forwards
