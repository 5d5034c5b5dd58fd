"""Train the translation model."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import thinwire
from thinwire.recipes.files import LABEL
from thinwire.recipes.loop import fit
from thinwire.recipes.model_files import load_model
from thinwire.recipes.task import Piece, Task
from thinwire.recipes.translate import saved
from thinwire.recipes.translate.batches import Batched
from thinwire.recipes.translate.corpus import Corpus
from thinwire.recipes.translate.embeddings import read_vectors
from thinwire.recipes.translate.eras import ERAS, Version
from thinwire.recipes.translate.model import Translator
from thinwire.recipes.translate.optimizers import make_optimizer
from thinwire.recipes.translate.options import TranslationTraining
from thinwire.recipes.translate.reports import Reports
from thinwire.recipes.translate.resets import apply_resets
from thinwire.recipes.translate.saving import ModelFiles
from thinwire.recipes.translate.schedule import Annealing
from thinwire.recipes.translate.sentences import Sentences
from thinwire.recipes.translate.updates import Updates
from thinwire.recipes.translate.validation import Validation


@dataclass(frozen=True)
class Prepared:
    corpus: Corpus
    training: Batched
    validation: dict[str, Batched]
    vectors: list[dict[int, list[float]]]
    first_weights: dict[str, Tensor] | None

    @property
    def remarks(self) -> list[str]:
        return self.corpus.remarks


def prepare(options: TranslationTraining) -> Prepared:
    options = options.resolved()
    corpus, limits = Corpus(options), (options.max_tokens, options.max_sentences, options.seed)
    sides = corpus.combined(
        options.train_subset, in_every_folder=True, upsampling=options.upsample_primary
    )
    training, validation = Batched(sides, corpus.batches(sides, *limits)), {}
    for name in options.valid_subsets:
        if options.combine_valid_subsets:
            sides = corpus.combined(name, in_every_folder=False)
        else:
            sides = corpus.split(name).sides
        validation[name] = Batched(sides, corpus.batches(sides, *limits)[: options.max_valid_steps])
        for numbers in validation[name].batches:  # A stray id should not wait an epoch to be found.
            validation[name].pair(numbers)
    if options.last_file.is_file() and not options.fresh:
        _require_resumable(options.last_file, corpus)
    weights = None
    if path := options.first_weights:
        model, shape = saved.build(saved.read(path), corpus)
        if shape != options.architecture.shape():
            raise thinwire.UsageError(f"{path} is not the model that --arch names: it has {shape}")
        weights = model.state_dict()
    size = options.architecture.shape().embedding
    paths = options.encoder_embed_path, options.decoder_embed_path
    vectors = [
        read_vectors(path, dictionary, size) if path else {}
        for path, dictionary in zip(paths, corpus.dictionaries, strict=True)
    ]
    options.make_room_for_reports(options.run_dir)
    return Prepared(corpus, training, validation, vectors, weights)


def _require_resumable(last: Path, corpus: Corpus) -> None:
    # Ours leave more, so a run that was killed in its first save just starts again.
    if not any(any(last.parent.glob(name)) for name in ("step-*", "metrics.jsonl", LABEL)):
        raise thinwire.UsageError(
            f"{last} has no checkpoint of thinwire's beside it to resume from. To start from its "
            "weights, give it as --restore-file with another --save-dir; or --fresh moves it aside"
        )
    try:
        model = load_model(last, saved.RECIPE)
    except thinwire.ThinwireError:
        return  # The checkpoints notice other dictionaries too, but cannot name the line.
    with model.reading_details():
        saved.require_dictionaries(model, corpus.dictionaries)


def _first_defaults(folder: Path) -> Version | None:
    """Those that the run in this folder began with, if it can be resumed."""
    with suppress(OSError, LookupError, ValueError):
        name = thinwire.Metrics.read(folder)[0]["settings"].get("defaults", "2017")
        if name in ERAS and any(folder.glob("step-*")):
            return name
    return None


def _model(data: Prepared, options: TranslationTraining) -> Translator:
    torch.manual_seed(options.seed)
    source, target = map(len, data.corpus.dictionaries)
    model = Translator(options.architecture.shape(), (source, target), options.dropout)
    for embedding, vectors in zip(
        (model.encoder.embedding, model.decoder.embedding), data.vectors, strict=True
    ):
        if vectors:
            embedding.words.data[list(vectors)] = torch.tensor(list(vectors.values()))
    if data.first_weights:
        model.load_state_dict(data.first_weights)
    return model


def train(job: thinwire.Job, data: Prepared, given: TranslationTraining) -> None:
    ignores_earlier_run = given.fresh or given.reset_optimizer
    # Only rank 0's machine need have the metrics.
    began_with = job.gather(None if ignores_earlier_run else _first_defaults(given.run_dir))[0]
    if began_with and not given.defaults and given.era != ERAS[began_with]:
        given = dataclasses.replace(given, began_with=began_with)
        data = prepare(given)  # The limit on a batch may be another.
    options, batches = given.resolved(), len(data.training.batches)
    updates, shape = Updates(batches, job, options), options.architecture.shape()
    reports = Reports(options, job, lambda: math.ceil(updates.epochs_after(updates.steps_done)))
    schedule = Annealing(options, updates, reports.tell)
    files = ModelFiles(options, options.run_dir, options.best_checkpoint_metric, options.maximizes)
    validation = Validation(options, data.corpus, data.validation, options.label_smoothing)
    source, target = map(len, data.corpus.dictionaries)
    reports.tell(
        f"{sum(map(len, data.training.batches)):,} pairs in {batches:,} batches, "
        f"{updates.steps_each:,} updates an epoch, "
        f"with {source:,} source and {target:,} target words"
    )
    reports.tell(given.why_these_defaults())
    reports.tell(schedule.describe())
    model, clip = _model(data, options).to(job.device), options.clip_norm or 0.0
    on_start = apply_resets(job, options, model, updates, schedule)

    def own_share(drawn: Tensor) -> Iterator[Piece]:
        update = [data.training.batches[number] for number in drawn.tolist()]
        per_update, epoch = updates.per_step, updates.loader.epoch
        total = sum(map(len if options.sentence_avg else data.training.tokens, update))
        for place in (places := range(job.rank, per_update, job.world_size)):
            # An epoch's last update may be short, and a rank without a batch still takes part.
            numbers = update[place] if place < len(update) else update[0][:1]
            # By the batch, so that dropout does not depend on which rank has it.
            torch.manual_seed(thinwire.derive_seed(options.seed, epoch, int(numbers[0])))
            weight = torch.tensor(per_update / total * (place < len(update)))
            yield Piece([*data.training.pair(numbers), weight], len(places), place == places[-1])

    def loss(model: nn.Module, source: Sentences, target: Sentences, weight: Tensor) -> Tensor:
        return model(source, target, options.label_smoothing) * weight

    def evaluate(model: nn.Module) -> dict[str, float]:
        epochs = updates.epochs_after(updates.steps_done)
        return validation(model, job) or {options.score_name: epochs}

    def on_evaluation(step: int, epoch: int | None, score: float, seconds: float) -> None:
        seconds = job.gather(seconds)[0] if options.stop_time_hours else 0
        schedule.note_validation(step, epoch, score, seconds)
        files.note(step, updates.finished + 1, score)
        if why := schedule.why_over(step):
            reports.add_to_file(f"training ends: {why}")

    task = Task(
        recipe=saved.RECIPE,
        details=saved.details_of(shape, data.corpus, options.dropout),
        identity={
            **dataclasses.asdict(shape),
            "optimizer": options.optimizer,
            "label_smoothing": options.label_smoothing,
            "valid_subset": options.valid_subset,
            "max_valid_steps": options.max_valid_steps,
            "checkpoint_suffix": options.checkpoint_suffix,
            "score": options.score_name,
            "dictionaries": thinwire.derive_seed(
                *(each.words for each in data.corpus.dictionaries)
            ),
        },
        data=[
            part
            for split in (data.training, *[*data.validation.values()][:1])
            for side in split.sides
            for part in (*side.paths, side.lengths)
        ],
        model=model,
        model_files=files.due,
        best_file=options.model_file.name,
        stale_files=files.stale,
        optimizer=make_optimizer(
            model.parameters(),
            options,
            options.rates[0],
            is_dense=options.spec == "dense",
            is_fp16=options.precision == "fp16",
        ),
        spec=options.spec_with_dgc_defaults(clip=clip),
        clip=clip,
        last_epoch=options.max_epoch or None,
        last_step=options.max_update or None,
        why_over=schedule.why_over,
        epochs=updates,
        rate=schedule.rate,
        schedule=schedule,
        loader=updates.loader,
        pieces=own_share,
        loss=loss,
        loss_unit=math.log(2),
        evaluate=evaluate,
        evaluate_every=options.updates_between_validations,
        on_start=on_start,
        on_evaluation=on_evaluation,
        on_record=reports.record,
        score=options.score_name,
        best="max" if options.maximizes else "min",
    )
    with closing(reports):
        fit(job, task, options)
