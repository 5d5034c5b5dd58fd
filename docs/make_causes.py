"""Write the page of causes from their tables: `make docs`."""

from pathlib import Path

from thinwire.diagnose.causes import GROUPS, NO_FAILURE, Cause

PAGE = Path(__file__).parent / "reference/causes.md"

_MESSAGES_SHOWN = 5
_HEADINGS = {
    "devices": "GPUs",
    "packages": "Packages",
    "processes": "Processes, data and limits",
    "ranks": "Ranks and the network",
    "training": "Training and checkpoints",
}
_INTRODUCTION = """# Causes

These are all the causes that a [diagnosis](../guides/failures.md) can name. Search this page for
your error's text, in which `...` stands for the part that varies. Each cause lists its commonest
messages, and `thinwire explain` knows more. `make docs` writes this page from the code.
"""


def page() -> str:
    parts = [_INTRODUCTION]
    for group, causes in GROUPS.items():
        parts.append(f"## {_HEADINGS[group]}\n")
        parts += [_entry(name, cause) for name, cause in causes.items()]
    return "\n".join(parts)


def _entry(name: str, cause: Cause) -> str:
    patterns = (*cause.signs, *cause.hints, *cause.symptoms)
    texts = (each.partition(" @ ")[0].strip("^$ ").replace("*", "...") for each in patterns)
    messages = list(dict.fromkeys(texts))[:_MESSAGES_SHOWN]
    lines = [f"### {name}", "", _sentence(cause.title)]
    if cause.likely:
        lines[-1] += f" Likely cause: {cause.likely}."
    if name == NO_FAILURE:
        lines[-1] += " Healthy runs print messages such as these."
    if messages:
        lines += ["", "```text", *messages, "```"]
    advice, _, command = cause.fix.partition("\n")
    lines += ["", f"**Try:** {advice}" + ("" if command else ".")]
    return "\n".join([*lines, *(["", f"  {command}"] if command else []), ""])


def _sentence(text: str) -> str:
    is_name = text.startswith(("torch", "thinwire"))
    return f"{text if is_name else text[0].upper() + text[1:]}."


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
