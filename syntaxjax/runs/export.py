"""Models as folders that stock transformers classes load."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.runs.huggingface import configs, names, t5
from syntaxjax.runs.huggingface.card import model_card
from syntaxjax.runs.huggingface.weights import write_weights
from syntaxjax.runs.models import Model, ModelLike, load_checkpoint, load_model
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.storage import PathLike, local_path, require_empty, write_json, write_text

log = logging.getLogger(__name__)


def export(
    model: ModelLike, out: PathLike, *, all_checkpoints: bool = False, by_words: bool = False
) -> list[Path]:
    """Writes weights, config, a fast tokenizer and a model card, and returns the folders.

    Args:
        model: A run, or `RUN/checkpoints/STEP`.
        out: A new folder.
        all_checkpoints: Write every checkpoint of the run, each to `out/step_N`.
        by_words: Write those of `checkpoint.words`, to `out/chck_1M` and so on, and the model
            itself to `out/main`.
    """
    folder = local_path(out)
    require_empty(folder)
    model = load_model(model)
    if not (all_checkpoints or by_words):
        return [_export_language_model(model, folder)]
    if (run := model.run) is None:
        raise UserError(f"{model.name} is not a run, so it has no series of checkpoints.")
    saved = run.steps
    steps = {f"step_{step}": step for step in saved} if all_checkpoints else {}
    if by_words:
        marks = run.record.get("word_checkpoints", {}).items()
        if not marks:
            raise UserError(f"{model.name} was trained without checkpoint.words. Drop --by_words.")
        named = {f"chck_{int(words) / 1e6:.12g}M": step for words, step in marks}
        if absent := [name for name, step in named.items() if step not in saved]:
            log.warning("%s has not saved %s.", model.name, ", ".join(absent))
        steps |= {name: step for name, step in named.items() if step in saved}
        steps["main"] = saved[-1] if model.step is None else model.step
    return [
        _export_language_model(load_checkpoint(run, step), folder / name)
        for name, step in steps.items()
    ]


def _export_language_model(model: Model, folder: Path) -> Path:
    # The run's own architecture has its dropout rates.
    architecture = model.run.architecture if model.run else model.architecture
    head = "LMHeadModel" if architecture.causal else "ForMaskedLM"
    with _whole_or_nothing(folder, model) as partial:
        if isinstance(architecture, T5Architecture):
            config = t5.config_of(architecture, model.step_facts)
            if prefix := t5.prefix_names(architecture):
                write_weights(partial, model.params, prefix, t5.PREFIX_FILE)
        else:
            config = configs.config_of(architecture, model.tokenizer, head)
        write_json(partial / "config.json", config)
        write_weights(partial, model.params, names.language_model_names(architecture))
        write_text(partial / "README.md", model_card(model))
    return folder


def export_classifier(
    base: Model, architecture: Architecture, params: Params, classes: Sequence[str], folder: Path
) -> None:
    """For `AutoModelForSequenceClassification`. No classes means regression."""
    labels = dict(enumerate(classes or ["score"]))
    config = configs.config_of(architecture, base.tokenizer, "ForSequenceClassification")
    config |= {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
    with _whole_or_nothing(folder, base) as partial:
        write_json(partial / "config.json", config)
        write_weights(partial, params, names.classifier_names(architecture))


@contextlib.contextmanager
def _whole_or_nothing(folder: Path, model: Model) -> Iterator[Path]:
    """A folder with the tokenizer in it, which gets its name once all is written."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export") as scratch:
        partial = Path(scratch) / "model"
        model.tokenizer.save(partial, model.architecture.causal, model.trained_length)
        yield partial
        partial.replace(folder)
