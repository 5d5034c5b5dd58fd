"""`thinwire compare`. Scripts, interruptions and real links are in tests/examples/."""

import dataclasses
import json
import math
import re
import shutil
import statistics
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import translation
from support.commands import hosts_or_skip, in_process, run, script
from support.comparing import OUT, TINY_TEXT, rows, runs_made
from support.pages import Page
from thinwire import UsageError
from thinwire.bench.compare import outcome
from thinwire.bench.compare.comparison import run_plan
from thinwire.bench.compare.outcome import Measurements, Outcome, Point
from thinwire.bench.compare.plan import Trial, make_plan
from thinwire.bench.compare.recipes import RECIPES
from thinwire.bench.compare.report import files, tables
from thinwire.bench.compare.report.summary import Summary
from thinwire.bench.compare.stored_runs import StoredRuns, describe_method
from thinwire.bench.compare.workloads import Recipe
from thinwire.pages.markup import one_line
from thinwire.recipes.text.model import ByteTransformer, Shape

pytestmark = pytest.mark.usefixtures("workdir")


def finished(score, sent=1000, kernels="numba"):
    curve = [Point(step, step / 10, sent * step / 4, score + 4 - step) for step in (1, 2, 3, 4)]
    return Outcome(status="finished", score=score, curve=curve, kernels=kernels)


def test_the_time_to_a_loss_counts_steps_as_well_as_their_speed():
    def curve(seconds_a_step, fall, lucky=None):
        return [
            Point(step, step * seconds_a_step, 0, 0 if step == lucky else 200 - fall * step)
            for step in range(1, 101)
        ]

    dense = curve(1, 1)
    assert tables.time_to_loss(dense, dense) == "99.0 s"
    assert tables.time_to_loss(curve(0.5, 2), dense) == "26.0 s"
    assert tables.time_to_loss(curve(0.1, 0.5, lucky=90), dense) == "not reached"


def go_through(plan, result, settings=None):
    """With `result(trial)` in place of training. Gives the summary and the runs that were made."""
    made = []
    stored = StoredRuns(OUT, settings or {"link": 1}, {name: [name] for name in plan.rates})
    summary = run_plan(plan, Recipe("text", []), stored, lambda t, _: made.append(t) or result(t))
    return summary, made


def test_translation_takes_fairseqs_spellings_and_shards():
    translation.write_texts((20, 5, 5))
    translation.preprocess()
    shutil.copytree("data-bin", "more")
    flags = ["--no-save", "--ddp-backend", "no_c10d", "--max-update", "2", *translation.TINY]
    with hosts_or_skip(2):
        done = in_process("compare", "--methods", "dense", "translate", "data-bin:more", *flags)
    assert done.stderr.count("--ddp-backend has no effect") == 1
    assert [row["status"] for row in rows("runs.csv")] == ["finished"]


def test_a_recipe_with_an_own_codec_and_a_rate_that_diverges():
    codec = "support.own_codecs:CoinFlips"
    Path("support").symlink_to(Path(__file__).parents[1] / "support")
    Path("words.txt").write_text("the quick brown fox\n" * 40)
    command = ["compare", "--methods", "dense", codec, "--lr", "2e-3", "dense=1e30,2e-3"]
    with hosts_or_skip(2):
        done = in_process(*command, *TINY_TEXT, "words.txt")
    blown, dense, own = rows("runs.csv")
    assert (blown["status"], dense["status"], own["method"]) == ("diverged", "finished", codec)
    assert len(runs_made(done)) == 3
    assert "dense, seed 0, lr 1e+30 diverged" in done.stdout
    assert [row["best_lr"] for row in rows("summary.csv")] == ["0", "1", "1"]
    # With DDP's first broadcast, the mean of the two ranks would be half a model more.
    model = sum(
        p.nbytes for p in ByteTransformer(Shape(layers=1, width=32, context=8)).parameters()
    )
    assert 5.9 < float(dense["bytes"]) / model < 6.4
    assert not list(OUT.rglob("*.safetensors"))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_each_recipe_has_the_flags_that_a_comparison_uses(recipe):
    options = recipe.load_options()
    flags = {field.name for field in dataclasses.fields(options)} | set(dir(options))
    assert {recipe.inputs, "compress", "seed", "run_dir"} <= flags


def test_the_first_seed_picks_the_rate_unless_all_are_asked_for():
    def result(trial):
        return finished({0.1: 1.0, 0.2: 2.0 - 1.5 * trial.seed}[trial.lr])

    plan = make_plan(["a"], [0, 1, 2], ["0.1,0.2"], all_rates=False)
    summary, made = go_through(plan, result)
    assert [(t.seed, t.lr) for t in made] == [(0, 0.1), (0, 0.2), (1, 0.1), (2, 0.1)]
    assert len(made) == plan.size
    assert summary.remarks[0] == "a did best at the lowest rate tried, 0.1"

    summary, made = go_through(make_plan(["a"], [0, 1, 2], ["0.1", "0.2"], all_rates=True), result)
    assert [(t.seed, t.lr) for t in made] == [(1, 0.2), (2, 0.2)]
    files.write_files(OUT, summary, Recipe("text", []), "somewhere")
    best = rows("summary.csv")[1]
    assert (best["best_lr"], best["score_mean"], best["score_min"]) == ("1", "0.5", "-1.0")
    assert float(best["score_sd"]) == statistics.stdev([2, 0.5, -1])


def test_a_rate_goes_to_a_spec_then_to_its_method_and_then_to_all():
    methods = ["dense", "topk", "topk:density=0.1"]
    plan = make_plan(methods, [0], ["1", "topk=2", "topk:density=0.1=3,4"], all_rates=False)
    assert list(plan.rates.values()) == [[1], [2], [3, 4]]


def test_only_failed_damaged_and_changed_runs_are_made_again(capsys):
    results = {"a": finished(1), "b": outcome.diverged("NaN"), "c": outcome.failed("no disk")}
    plan = make_plan(list(results), [0], [], all_rates=False)

    def made(**settings):
        return [t.method for t in go_through(plan, lambda t: results[t.method], settings)[1]]

    assert made(link=1) == ["a", "b", "c"]
    assert made(link=1) == ["c"]
    (stored,) = OUT.glob("runs/a-*/result.json")
    assert made(link=2) == ["a", "b", "c"]
    assert "earlier runs with another link are kept, but not used" in capsys.readouterr().err
    stored.write_text(stored.read_text()[:50])
    assert made(link=1) == ["a", "c"]
    stored.write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="has format 2"):
        made(link=1)


def test_edited_data_and_codecs_count_as_changes():
    source = (Path(__file__).parents[1] / "support/own_codecs.py").read_text()
    facts = []
    for edit in ("", "# edited"):
        path = Path(script(source + edit, "edited_codec.py"))
        facts.append((describe_method("edited_codec:Peaks"), Recipe("text", [], [path]).settings()))
    assert all(before != after for before, after in zip(*facts, strict=True))


METERED = """
    import torch
    from pathlib import Path
    from thinwire.launch.in_rank.meter import Meter

    Meter(Path("samples"), None, None).install()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.ones_(model.module.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
    for value in (2.0**120, 1.0, float("inf")):
        loss = model(torch.tensor([value])).sum()
        scaler.scale(loss).backward()
        loss *= 2
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


def test_each_step_has_its_own_loss_even_if_the_scaler_skips_it():
    run(sys.executable, script(METERED))
    samples = map(json.loads, Path("samples").read_text().splitlines())
    assert {each["step"]: each["loss"] for each in samples} == {1: 2.0**120, 2: 1, 3: math.inf}


def test_an_image_model_that_diverges_in_validation_has_not_failed(tmp_path):
    records = [{"format": 1}, {"step": 4, "loss/test": None, "acc/test_top1": 10.0}]
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))
    OUT.mkdir(parents=True)
    measured = Measurements("the model has diverged at step 4", [], "", tmp_path)
    assert Recipe("image", []).read(measured, OUT).status == "diverged"


def test_a_small_score_keeps_its_digits(capsys):
    summary, _ = go_through(make_plan(["a"], [0], [], all_rates=False), lambda _: finished(3.21e-5))
    assert "3.21e-05" in tables.overview(summary.chosen, "loss")[1][0]
    assert "3.21e-05" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "what"), [("train.py", "script"), ("live_codec.py", "codec of")])
def test_an_edit_between_two_runs_stops_the_comparison(name, what, monkeypatch):
    script((Path(__file__).parents[1] / "support/own_codecs.py").read_text(), "live_codec.py")
    monkeypatch.delitem(sys.modules, "live_codec", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    editor = script(f"open({name!r}, 'a').write('# edited')")
    done = in_process("compare", "--methods", "live_codec:Peaks", "--seeds", 0, 1, editor, status=1)
    assert re.search(f"the {what} .*has changed since the comparison began", done.stderr)
    assert len(list(OUT.rglob("rank-0.log"))) == 1


def test_a_method_that_the_script_never_applied_gets_a_remark():
    plan = make_plan(["dense", "int4", "int8"], [0], [], all_rates=False)
    summary, _ = go_through(plan, lambda t: finished(1, kernels="numba" * (t.method == "int8")))
    (remark,) = summary.remarks
    assert "compressed nothing under int4" in remark


def test_the_frontier_leaves_out_what_is_beaten_on_both():
    results = {"a": finished(1, 900), "b": finished(3, 500), "c": finished(2, 100)}
    plan = make_plan(list(results), [0], [], all_rates=False)
    outcomes = {Trial(name, 0, None): result for name, result in results.items()}
    for maximize, names in ((False, ["c", "a"]), (True, ["c", "b"])):
        summary = Summary(plan=plan, outcomes=outcomes, maximize=maximize)
        assert [group.method for group in summary.frontier] == names


def test_names_stay_text(capsys):
    names = ["<script>alert(1)</script>", "=1+1;@A1", "_$\\frac$ \x1b[2J\n模型", "-broken"]
    reason = "<img src=x>\x1b[31m"

    def result(trial):
        return outcome.failed(reason) if trial.method == "-broken" else finished(len(trial.method))

    summary, _ = go_through(make_plan(names, [0], [], all_rates=False), result)
    files.write_files(OUT, summary, Recipe("text", ["</title><b>", "--token=hunter22"]), "here")
    text = (OUT / "report.html").read_text(encoding="utf-8")
    page = Page(text)
    assert page.tags.count("svg") == 4
    assert not {"script", "img", "b"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert all(page.texts.count(one_line(name)) == 5 for name in names[:3])
    assert "hunter22" not in text
    assert "\x1b" not in text + capsys.readouterr().err
    assert names[0] in ElementTree.parse(OUT / "frontier.svg").getroot().itertext()
    for file in ("runs.csv", "summary.csv"):
        assert [row["method"] for row in rows(file)][1::2] == ["'=1+1;'@A1", "'-broken"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "end with what to train"),
        ("--methods int4 txet", "end with what to train"),
        ("--methods int3 text", "unknown method"),
        ("--methods no.such:Codec text", "cannot load the codec"),
        ("--seeds -1 text", "must be from 0"),
        ("--lr fast text", "rates above 0"),
        ("--lr sign=1 text", "not among --methods"),
        ("--link fast text", "such as 100mbit"),
        ("-n 1 text", "from 2 to 64"),
        ("--nnodes 2 text", "needs --master-addr"),
        ("--nnodes 2 --master-addr here --link 1gbit text", "uses a real one"),
        ("--out train.py text", "is a file"),
        ("text --seeds 1", "own flags go before text"),
        ("text --compress int4", "compare sets each run's method"),
        ("text --log-dir logs", "--log-dir cannot follow text"),
        ("text --steps 0", "--steps must be above 0"),
        ("text absent.txt", "no file or folder absent.txt"),
        ("text --steps 1 .", "would become part of the data"),
        ("--methods dgc text --optimizer adamw", "only with --optimizer sgd"),
        ("translate d --distributed-world-size 2", "--distributed-world-size cannot follow"),
        ("translate d --user-dir x", "does not support --user-dir"),
        ("translate d --optimizer nag", "would never end"),
        ("translate d --max-epoch 1 --disable-validation", "leave out --disable-validation"),
        ("--score (.) text", "is for scripts"),
        ("absent.py", "there is no file"),
        ("-m absent", "there is no module"),
        ("-m absent.module", "No module named 'absent'"),
        ("-m divides_by_zero.module", "ZeroDivisionError"),
        ("--lr 0.1 train.py", "write {lr} among its arguments"),
        ("train.py {lr}", "--lr has none for dense"),
        ("--score loss train.py", "needs one group"),
        ("--score ( train.py", "not a regular expression"),
        ("--maximize train.py", "goes with --score"),
    ],
)
def test_wrong_calls_start_nothing(flags, message):
    for name in ("train.py", "divides_by_zero.py"):  # Other tests leave a train.py importable.
        script("1 / 0", name)
    assert message in in_process("compare", "--methods", "dense", *flags.split(), status=2).stderr
    assert not OUT.exists()
