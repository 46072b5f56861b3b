"""Models as folders that stock transformers classes load."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.components.component import Params
from syntaxjax.errors import UserError
from syntaxjax.models.stock import SECTION, Stock
from syntaxjax.runs.folder.run import Run
from syntaxjax.runs.huggingface.card import model_card
from syntaxjax.runs.huggingface.configs import config_of, stock_of
from syntaxjax.runs.huggingface.weights import write_weights
from syntaxjax.runs.models import Model, ModelLike, load_checkpoint, load_model, stored_weights_id
from syntaxjax.storage.folders import claim, whole_or_nothing
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import write_json, write_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SERIES_RECORD = ".export.json"


def export(
    model: ModelLike, out: PathLike, *, all_checkpoints: bool = False, by_words: bool = False
) -> list[Path]:
    """Writes weights, config, a fast tokenizer and a model card, and returns the folders.

    If a series of checkpoints is interrupted, calling it again writes the rest.

    Args:
        model: A run, or `RUN/checkpoints/STEP`.
        out: A new folder.
        all_checkpoints: Write every checkpoint of the run, each to `out/step_N`.
        by_words: Write those of `checkpoint.words`, to `out/chck_1M` and so on, and the model
            itself to `out/main`.
    """
    folder = local_path(out)
    if not (all_checkpoints or by_words):
        claim(folder)
        return [_export_language_model(load_model(model), folder)]
    claim(folder, _SERIES_RECORD)
    model = load_model(model)
    if (run := model.run) is None:
        raise UserError(f"{model.name} is not a run, so it has no series of checkpoints.")
    steps = {f"step_{step}": step for step in run.steps} if all_checkpoints else {}
    if by_words:
        steps |= _by_words(run) | {"main": run.steps[-1] if model.step is None else model.step}
    weights = {name: stored_weights_id(run, step) for name, step in steps.items()}
    record = {"format_version": FORMAT_VERSION, "weights": weights}
    earlier = claim(folder, _SERIES_RECORD, record)["weights"]
    done = [name for name in earlier if (folder / name).is_dir()]
    own = {*weights.values(), *(stored_weights_id(run, step) for step in run.steps if done)}
    if other := [
        name
        for name in done
        if weights.get(name, earlier[name]) != earlier[name] or earlier[name] not in own
    ]:
        raise UserError(f"{folder / other[0]} holds other weights. Name a new folder.")
    write_json(folder / _SERIES_RECORD, record | {"weights": earlier | weights})
    for name, step in steps.items():
        if name not in done:
            _export_language_model(load_checkpoint(run, step), folder / name)
    return [folder / name for name in steps]


def _by_words(run: Run) -> dict[str, int]:
    marks = run.record.get("word_checkpoints", {})
    if not marks:
        raise UserError(f"{run.path} was trained without checkpoint.words. Drop --by_words.")
    named = {f"chck_{int(words) / 1e6:.12g}M": step for words, step in marks.items()}
    if absent := [name for name, step in named.items() if step not in run.steps]:
        log.warning("%s has not saved %s.", run.path, ", ".join(absent))
    return {name: step for name, step in named.items() if name not in absent}


def _export_language_model(model: Model, folder: Path) -> Path:
    # The run's own architecture has its dropout rates.
    architecture = model.run.architecture if model.run else model.architecture
    stock = stock_of(model.family, architecture, model.objective.stock_head)
    config = config_of(stock, model.tokenizer)
    if SECTION in config:
        config[SECTION] |= {"step": model.step_facts}
    with whole_or_nothing(folder) as unfinished:
        _write(model, model.params, stock, config, unfinished)
        write_text(unfinished / "README.md", model_card(model, stock.warning))
    return folder


def export_classifier(
    base: Model, stock: Stock, params: Params, classes: Sequence[str], folder: Path
) -> None:
    """For `AutoModelForSequenceClassification`. No classes means regression."""
    labels = dict(enumerate(classes or ["score"]))
    config = config_of(stock, base.tokenizer)
    config |= {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
    with whole_or_nothing(folder) as unfinished:
        _write(base, params, stock, config, unfinished)


def _write(
    model: Model, params: Params, stock: Stock, config: Mapping[str, Any], folder: Path
) -> None:
    if stock.warning:
        log.warning("%s", stock.warning)
    model.tokenizer.save(folder, not model.objective.ends_text, model.trained_length)
    write_json(folder / "config.json", config)
    write_weights(folder, params, stock.names)
    for file, names in stock.side_files.items():
        write_weights(folder, params, names, file)
