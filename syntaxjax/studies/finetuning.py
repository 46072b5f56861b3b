"""Fine-tuning on GLUE or on a user's own labelled sentences, over several seeds."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from syntaxjax.corpus import labelled, tfds
from syntaxjax.corpus.labelled import LabelledData
from syntaxjax.errors import UserError, require_positive
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.mlm.classifier import ClassificationTask, Encoded, bind_classifier, encode_example
from syntaxjax.probes.batches import Rows, map_rows
from syntaxjax.probes.results import Result, result
from syntaxjax.probes.task_metrics import task_metrics
from syntaxjax.runs.export import export_classifier
from syntaxjax.runs.models import Model, ModelLike, load_model
from syntaxjax.storage import PathLike, read_records, write_json, write_records
from syntaxjax.studies import finetuning_folder
from syntaxjax.studies.finetuning_folder import CHECKPOINT_EVERY, PREDICTIONS
from syntaxjax.training.loop import Plan, fit
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import adamw, rate_schedule

log = logging.getLogger(__name__)

_DROPOUT, _WARMUP_FRACTION, _WEIGHT_DECAY = 0.1, 0.1, 0.01
_SHORTEST_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class _Recipe:
    epochs: float
    batch_size: int
    learning_rate: float
    max_length: int
    limit: int | None


def finetune(
    model: ModelLike,
    data: PathLike,
    out: PathLike,
    *,
    task: str | None = None,
    dev: PathLike | None = None,
    columns: Sequence[str] = (),
    regression: bool = False,
    seeds: Sequence[int] = (0,),
    limit: int | None = None,
    epochs: float = 3,
    batch_size: int = 32,
    learning_rate: float = 2e-5,
    max_length: int = 128,
    encoding: str = "utf-8",
) -> Result:
    """Trains all weights with a new head, and scores the last step on dev. Calling again resumes.

    For GLUE, `data` is its folder or `tfds:glue`, and `task` is one name, several with commas, or
    `all`. Otherwise `data` and `dev` are CSV, TSV or JSON Lines files. `limit` trains on a fixed
    random sample of that many rows. A task's score is the mean of its metrics, and `score` is the
    mean over tasks, without WNLI.
    """
    recipe = _Recipe(epochs, batch_size, learning_rate, max_length, limit)
    require_positive(**dataclasses.asdict(recipe))
    finetuning_folder.require_seeds(seeds)
    if max_length < _SHORTEST_LENGTH:
        raise UserError(f"max_length must be at least {_SHORTEST_LENGTH}.")
    tasks = _read_tasks(str(data), task, dev, columns, regression, encoding)
    model = load_model(model)
    if model.architecture.seq2seq:
        raise UserError(f"{model.name} is a T5, which writes text. Use finetune_seq2seq.")
    with finetuning_folder.opened(out) as folder:
        results = {
            name: _run_task(model, name, rows, recipe, seeds, folder / name)
            for name, rows in tasks.items()
        }
        counted = [values for name, values in results.items() if name != "wnli" or len(tasks) == 1]
        means = {key: np.mean([each[key] for each in counted]) for key in ("score", "baseline")}
        summary = result(model, means | dataclasses.asdict(recipe) | results)
        write_json(folder / "results.json", finetuning_folder.versioned(summary))
    return summary


def _read_tasks(
    data: str,
    task: str | None,
    dev: PathLike | None,
    columns: Sequence[str],
    regression: bool,
    encoding: str,
) -> dict[str, LabelledData]:
    if not task:
        if not dev:
            raise UserError("Name a GLUE task with --task, or your own held-out rows with --dev.")
        return {"task": labelled.read_own(data, str(dev), columns, regression, encoding)}
    if dev or columns or regression:
        raise UserError("--dev, --columns and --regression are for your own data. Drop --task.")
    names = [labelled.glue_name(name) for name in task.split(",")]
    if names == ["all"]:
        present = {labelled.glue_name(path.name) for path in Path(data).expanduser().glob("*")}
        wanted = [name for name in labelled.GLUE if name != "wnli"]
        names = [name for name in wanted if tfds.is_tfds(data) or name in present]
        if not names:
            raise UserError(f"{data} has none of GLUE's task folders, such as CoLA.")
        if absent := [name for name in wanted if name not in names]:
            log.warning("%s lacks %s, so the mean is not GLUE's.", data, ", ".join(absent))
    return {name: labelled.read_glue(name, data, encoding) for name in names}


def _run_task(
    model: Model, name: str, data: LabelledData, recipe: _Recipe, seeds: Sequence[int], folder: Path
) -> dict[str, Any]:
    settings = {"data": _fingerprint(data), **dataclasses.asdict(recipe)}
    finetuning_folder.claim(folder, model.params["body"], settings)
    sample = np.random.default_rng(0).permutation(len(data.train))[: recipe.limit]
    parts = {"train": [data.train[index] for index in np.sort(sample)], **data.dev}
    length = min(recipe.max_length, model.architecture.max_positions)
    encode = functools.partial(encode_example, model.tokenizer, model.architecture)
    encoded = {part: [encode(row.texts, length) for row in rows] for part, rows in parts.items()}
    labels = {part: np.array([row.label for row in rows]) for part, rows in parts.items()}
    truncated = {part: sum(each.truncated for each in rows) for part, rows in encoded.items()}
    if any(truncated.values()):
        log.info("%s: %d rows are cut to %d tokens.", name, sum(truncated.values()), length)

    trained_on = {row.texts for row in parts["train"]}
    seen = sum(row.texts in trained_on for rows in data.dev.values() for row in rows)
    if seen:
        log.warning("%s: %d dev rows are also training rows.", name, seen)

    def scores(predictions: dict[str, np.ndarray]) -> dict[str, Any]:
        metrics = {
            metric + split.removeprefix("dev"): value
            for split, predicted in predictions.items()
            for metric, value in task_metrics(data.metrics, labels[split], predicted).items()
        }
        return {"score": np.mean(list(metrics.values())), **metrics}

    runs = {}
    for seed in seeds:
        run = folder / f"seed_{seed}"
        if not (run / PREDICTIONS).is_file():
            log.info("%s, seed %d: %d training rows.", name, seed, len(sample))
            _train_and_predict(model, data, encoded, labels["train"], recipe, seed, run)
        predictions = _read_predictions(run, data)
        collapsed = any(len(np.unique(predicted)) == 1 for predicted in predictions.values())
        if collapsed:
            log.warning("%s, seed %d collapsed: it gives every dev row the same label.", name, seed)
        runs[f"seed {seed}"] = scores(predictions) | {"collapsed": collapsed}

    values, frequencies = np.unique(labels["train"], return_counts=True)
    guess = values[frequencies.argmax()] if data.classes else labels["train"].mean()
    baseline = scores({split: np.full(len(rows), guess) for split, rows in data.dev.items()})
    by_seed = [run["score"] for run in runs.values()]
    mean = {key: np.mean([run[key] for run in runs.values()]) for key in baseline}
    return {
        "score": mean["score"],
        "standard_deviation": np.std(by_seed, ddof=1) if len(by_seed) > 1 else None,
        "baseline": baseline["score"],
        "dev_rows_in_training": seen,
        "training_classes": {
            label: np.sum(labels["train"] == index) for index, label in enumerate(data.classes)
        },
        "rows": {part: len(rows) for part, rows in parts.items()},
        "rows_truncated": truncated,
        "metrics": runs | {"mean": mean, "majority" if data.classes else "constant": baseline},
    }


def _fingerprint(data: LabelledData) -> str:
    rows = hashlib.sha256(repr(data.classes).encode())
    for part in (data.train, *data.dev.values()):
        for example in part:
            rows.update(repr(tuple(example)).encode())
    return rows.hexdigest()


def _train_and_predict(
    model: Model,
    data: LabelledData,
    encoded: dict[str, list[Encoded]],
    labels: np.ndarray,
    recipe: _Recipe,
    seed: int,
    run: Path,
) -> None:
    architecture = dataclasses.replace(
        model.architecture, dropout=_DROPOUT, attention_dropout=_DROPOUT
    )
    mesh, steps = (
        Mesh(jax.local_devices()),
        math.ceil(recipe.epochs * len(labels) / recipe.batch_size),
    )
    task = ClassificationTask(
        architecture,
        encoded["train"],
        labels,
        len(data.classes),
        recipe.batch_size,
        steps,
        seed,
        mesh.size,
    )
    warmup = round(_WARMUP_FRACTION * steps)
    schedule = rate_schedule(recipe.learning_rate, warmup, steps, "linear")
    optimizer = adamw(schedule, weight_decay=_WEIGHT_DECAY)
    saves = range(0, steps, CHECKPOINT_EVERY)
    plan = Plan(steps, seed, 10, saves, pretrained={"body": model.params["body"]})
    run.mkdir(exist_ok=True)
    params = mesh.whole(fit(task, optimizer, plan, mesh, run))
    if not (run / "model").is_dir():
        longest = max(model.trained_length, *(len(each.tokens) for each in encoded["train"]))
        base = dataclasses.replace(model, trained_length=longest)
        export_classifier(base, architecture, params, data.classes, run / "model")

    def named(label: float) -> Any:
        return data.classes[int(label)] if data.classes else label

    records = []
    for split, examples in data.dev.items():
        rows = (
            (index, {"tokens": each.tokens, "token_types": each.token_types, "at": each.at})
            for index, each in enumerate(encoded[split])
        )
        outputs = dict(map_rows(_outputs, dataclasses.replace(model, params=params), rows))
        for index, example in enumerate(examples):
            guess = named(outputs[index].argmax() if data.classes else outputs[index][0])
            record = {"split": split, "texts": example.texts, "label": named(example.label)}
            records.append(record | {"prediction": guess, "outputs": outputs[index]})
    write_records(run / PREDICTIONS, records)
    finetuning_folder.remove_checkpoints(run)


def _read_predictions(run: Path, data: LabelledData) -> dict[str, np.ndarray]:
    records = read_records(run / PREDICTIONS)
    value = data.classes.index if data.classes else float
    return {
        split: np.array([value(r["prediction"]) for r in records if r["split"] == split])
        for split in data.dev
    }


@functools.partial(jax.jit, static_argnums=0)
def _outputs(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    return bind_classifier(architecture, params)(rows, rows["at"][:, None], None)[:, 0]
