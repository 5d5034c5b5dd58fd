"""Write a comparison's files: the CSV, the plots, and one page that holds it all."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from thinwire import __version__
from thinwire.basics.files import replacing
from thinwire.bench.compare.report import plots, tables
from thinwire.bench.compare.report.summary import Summary
from thinwire.bench.compare.workloads import Workload
from thinwire.diagnose.secrets import redact

PAGE = "report.html"

_CAPTIONS = {
    "loss-time": "Time runs from the end of the first step.",
    "loss-steps": "A line is the mean over seeds, and its band is their range.",
    "loss-bytes": "Start-up is left out, such as DDP's first broadcast of the weights.",
    "frontier": "The line joins the methods that no other beats on both. Bars span the seeds.",
}
_STYLE = f"""
:root {{ color-scheme: light dark; --ink: {plots.INK}; --paper: {plots.PAPER};
  --grid: {plots.GRID}; --faint: #59636e }}
@media (prefers-color-scheme: dark) {{
  :root {{ --ink: #e6edf3; --paper: #0d1117; --grid: #2a313c; --faint: #9aa4b0 }} }}
body {{ font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 76rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.5rem; margin-bottom: .25rem }}
h2 {{ font-size: 1.1rem; margin-top: 2rem }}
p, li {{ overflow-wrap: anywhere }}
.wide {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .35rem .8rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid var(--grid) }}
tr > :first-child {{ text-align: left; padding-left: 0; white-space: normal;
  overflow-wrap: anywhere; min-width: 7rem; max-width: 24rem }}
.plots {{ display: grid; gap: 2rem; margin-top: 2rem;
  grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)) }}
figure {{ margin: 0 }}
figcaption, .faint {{ color: var(--faint); font-size: .875rem }}
svg {{ width: 100%; height: auto }}
""" + "".join(
    f'svg [style*="{part}: {colour}"] {{ {part}: var(--{name}) !important }}\n'
    for part in ("fill", "stroke")
    for name, colour in (("ink", plots.INK), ("paper", plots.PAPER), ("grid", plots.GRID))
)


OWN_FILES = (PAGE, "summary.csv", "runs.csv", *(f"{name}.svg" for name in _CAPTIONS))


def write_files(out: Path, summary: Summary, workload: Workload, setting: str) -> None:
    """`setting` says where the runs were made."""
    drawn = plots.draw(summary, workload.score_name)
    for name in _CAPTIONS.keys() - drawn.keys():
        (out / f"{name}.svg").unlink(missing_ok=True)  # It would be from other settings.
    files = {
        "summary.csv": tables.summary_csv(summary),
        "runs.csv": tables.runs_csv(summary),
        **{f"{name}.svg": svg for name, svg in drawn.items()},
        PAGE: _page(summary, workload, setting, drawn),
    }
    for name, text in files.items():
        with replacing(out / name) as partial:
            partial.write_text(text, encoding="utf-8", newline="")


def _page(summary: Summary, workload: Workload, setting: str, drawn: Mapping[str, str]) -> str:
    title, plan = _text(redact(workload.title)), summary.plan
    seeds = ", ".join(map(str, plan.seeds))
    body = [
        "<h1>Methods compared</h1>",
        f"<p><code>{title}</code><br>{_text(setting)}</p>",
        _table(*tables.overview(summary.chosen, workload.score_name)),
        f'<p class="faint">Means ± standard deviations of the finished runs. Seeds: {seeds}.</p>',
        '<div class="plots">',
        *(f"<figure>{drawn[n]}<figcaption>{_CAPTIONS[n]}</figcaption></figure>" for n in drawn),
        "</div>",
    ]
    if remarks := summary.remarks:
        body += ["<h2>Remarks</h2>", f"<ul>{_each('li', remarks)}</ul>"]
    tuned = [(name, lr) for name, rates in plan.rates.items() if len(rates) > 1 for lr in rates]
    if tuned:
        groups = [summary.group(name, lr, plan.tuning_seeds) for name, lr in tuned]
        header, rows = tables.overview(groups, workload.score_name)
        basis = "all seeds" if plan.all_rates else f"seed {plan.seeds[0]}"
        body += [f"<h2>Learning rates, on {basis}</h2>", _table(header[:4], [r[:4] for r in rows])]
    body.append(f'<p class="faint">Made by thinwire {__version__}.</p>')
    head = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>thinwire compare: {title}</title>",
        f"<style>{_STYLE}</style>",
    ]
    return "\n".join([*head, *body, "</html>\n"])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [_each("th", header), *(_each("td", row) for row in rows)]
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _text(text: str) -> str:
    return escape(tables.one_line(text))
