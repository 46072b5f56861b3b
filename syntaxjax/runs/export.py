"""Models as folders that stock transformers classes load, each with a model card."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors

from syntaxjax import __version__
from syntaxjax.corpus.parsing.annotation import TRAINING_WORDS
from syntaxjax.errors import UserError, abridged
from syntaxjax.models.architecture import Params
from syntaxjax.models.families.base import SECTION, Stock
from syntaxjax.runs.huggingface import stock_of, write_weights
from syntaxjax.runs.loading import Model, ModelLike, load_checkpoint, load_model, stored_weights_id
from syntaxjax.runs.mixture_text import mixture_in_words
from syntaxjax.runs.record import Identity, Stage
from syntaxjax.runs.run import Run
from syntaxjax.storage.folders import claim, whole_or_nothing
from syntaxjax.storage.paths import PathLike, local_path, without_folders
from syntaxjax.storage.records import write_json, write_text
from syntaxjax.training import checkpoints

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SERIES_RECORD = ".export.json"
#: BabyLM's pipeline fine-tunes on inputs of this length.
_PIPELINE_LENGTH = 512
_SHIFTED = (
    "This model predicts a masked token from the position to its left. Score it with the `mntp` "
    "backend of BabyLM's pipeline; fill-mask and the class's own loss read the wrong position."
)
#: By the kind of head: the Hub's tag, and the word in `AutoModelFor...LM`.
_TASKS = {
    "masked": ("fill-mask", "Masked"),
    "causal": ("text-generation", "Causal"),
    "seq2seq": ("text-generation", "Seq2Seq"),
}
_REORDERED_NOTE = (
    "**This is a model of a reordered language**: the words of each sentence were {}. syntaxjax "
    "reorders minimal pairs and held-out text for it. transformers and other tools do not."
)
_PREFIX_NOTE = (
    "STEP's prefix is in `prefix.safetensors`, which transformers does not read. A fine-tuned "
    "model needs `prefix.weight` put before its `inputs_embeds`; `syntaxjax generate` does that."
)


def export(
    model: ModelLike,
    out: PathLike,
    *,
    all_checkpoints: bool = False,
    by_words: bool = False,
    head: str | None = None,
) -> list[Path]:
    """Writes weights, config, a fast tokenizer and a model card, and returns the folders.

    If a series of checkpoints is interrupted, calling it again writes the rest.

    Args:
        model: A run, or `RUN/checkpoints/STEP`.
        out: A new folder.
        all_checkpoints: Write every checkpoint of the run, each to `out/step_N`.
        by_words: Write those of `checkpoint.words`, to `out/chck_1M` and so on, and the model
            itself to `out/main`. A name past the end of the run gets its last weights.
        head: For a hybrid model, the kind of class to write: `masked` (the default) or `causal`.
    """
    folder = local_path(out)
    is_series = all_checkpoints or by_words
    claim(folder, _SERIES_RECORD if is_series else "")
    model = load_model(model)
    model.require_unedited("no transformers class holds one")
    head = head or model.objective.stock_head
    if not is_series:
        _export_language_model(model, _choose_class(model, head), head, folder)
        return [folder]
    if (run := model.run) is None:
        raise UserError(f"{model.name} is not a run, so it has no series of checkpoints.")
    stock = _choose_class(model, head)
    steps = {f"step_{step}": step for step in run.steps} if all_checkpoints else {}
    past_the_end: list[str] = []
    if by_words:
        by_name, past_the_end = _by_words(run)
        steps |= by_name | {"main": run.steps[-1] if model.step is None else model.step}
        _warn_of_short_inputs(model)
    with _advice_if_unwritable(folder):
        unwritten = _start_series(folder, run, steps, head)
    for name in unwritten:
        checkpoint = load_checkpoint(run, steps[name])
        _export_language_model(checkpoint, stock, head, folder / name, name in past_the_end)
    return [folder / name for name in steps]


def _start_series(folder: Path, run: Run, steps: dict[str, int], head: str) -> list[str]:
    """Records the weights that each name stands for, and returns the names still to be written."""
    weights = {name: stored_weights_id(run, step) for name, step in steps.items()}
    record = {"format_version": FORMAT_VERSION, "weights": weights, "head": head}
    stored = claim(folder, _SERIES_RECORD, record)
    if stored.get("head", head) != head:
        raise UserError(f"{folder} holds an export --as {stored['head']}. Name a new folder.")
    written = {name: id_ for name, id_ in stored["weights"].items() if (folder / name).is_dir()}
    of_run = {stored_weights_id(run, step) for step in run.steps} if written else set()
    for name, written_id in written.items():
        if written_id not in of_run or written_id != weights.get(name, written_id):
            raise UserError(f"{folder / name} holds other weights. Name a new folder.")
    write_json(folder / _SERIES_RECORD, record | {"weights": stored["weights"] | weights})
    return [name for name in steps if name not in written]


def _by_words(run: Run) -> tuple[dict[str, int], list[str]]:
    """Each folder's step, and the folders whose names lie past the end of the run."""
    asked, last = run.values["checkpoint.words"], run.values["train.steps"]
    if not asked:
        raise UserError(f"{run.path} was trained without checkpoint.words. Drop --by_words.")
    marks = {int(words): step for words, step in run.record["word_checkpoints"].items()}
    seen = load_checkpoint(run, last).progress["words_seen"] if last in run.steps else math.inf
    named = {f"chck_{words / 1e6:.12g}M": words for words in sorted({*asked, *marks})}
    steps = {name: last if words > seen else marks.get(words) for name, words in named.items()}
    if past_the_end := [name for name, words in named.items() if words > seen]:
        message = "The run saw %s words, so its last weights go to %s. The model cards say so."
        log.warning(message, f"{seen:,.0f}", ", ".join(past_the_end))
    if absent := [name for name, step in steps.items() if step not in run.steps]:
        log.warning("%s has not saved %s.", run.path, ", ".join(absent))
    return {name: step for name, step in steps.items() if step in run.steps}, past_the_end


def _warn_of_short_inputs(model: Model) -> None:
    positions = model.architecture.max_positions
    if positions < _PIPELINE_LENGTH:
        limit = f"takes {positions}, so pass --sequence_length {positions} there"
    elif model.trained_length < _PIPELINE_LENGTH:
        limit = f"was trained on {model.trained_length} at most, so later positions are untrained"
    else:
        return
    log.warning(
        "BabyLM's pipeline fine-tunes on %d tokens. This model %s.", _PIPELINE_LENGTH, limit
    )


def _choose_class(model: Model, head: str) -> Stock:
    """The class to write, with all that its user must know as its `warning`."""
    objective = model.objective
    if head not in objective.stock_heads:
        raise UserError(
            f"{model.name} was not trained as a {head} model, so it cannot be exported as one. "
            "Drop --as."
        )
    # The run's own architecture has its dropout rates.
    architecture = model.run.architecture if model.run else model.architecture
    classes = {kind: model.family.to_stock(architecture, kind) for kind in objective.stock_heads}
    possible = {kind: stock for kind, stock in classes.items() if stock}
    if possible and head not in possible:
        other = next(iter(possible))
        raise UserError(f"transformers has no {head} {model.family.name}. Export it --as {other}.")
    stock = stock_of(model.family, architecture, head)
    warnings = [stock.warning] if stock.warning else []
    if head == "masked" and objective.predicts_next:
        warnings.append(_SHIFTED)
        # Its class would misread it, so config.json records the objective.
        values = {field.key: getattr(objective, name) for name, field in objective.fields().items()}
        values |= {key: _public(value) for key, value in values.items() if isinstance(value, str)}
        ours = {"objective": {"name": objective.name, "config": values}}
        stock = stock._replace(config=stock.config | {SECTION: ours})
    if stock.is_new:
        older = [kind for kind in possible if not possible[kind].is_new]
        warnings.append(
            f"{stock.class_name} needs transformers 5. BabyLM's pipeline pins 4.51.3, which has "
            "no such class" + (f"; for it, export with `--as {older[0]}`." if older else ".")
        )
    for warning in warnings:
        log.warning("%s", warning)
    return stock._replace(warning="\n\n".join(warnings))


def _export_language_model(
    model: Model, stock: Stock, head: str, folder: Path, is_past_the_end: bool = False
) -> None:
    notes = [stock.warning] if stock.warning else []
    ours = dict(stock.config.get(SECTION, {}))
    if ours and model.objective.writes_text:
        ours["step"] = model.step_facts
    if is_past_the_end:
        seen = ours["words_seen"] = round(model.progress["words_seen"])  # for `track`
        note = (
            f"This folder is called `{folder.name}` because BabyLM's pipeline loads that name. The "
            f"run ended after {seen:,} words, and these are its last weights."
        )
        notes = [note, *notes]
    if ours:
        stock = stock._replace(config=stock.config | {SECTION: ours})
    with _advice_if_unwritable(folder), whole_or_nothing(folder) as unfinished:
        _write(model, model.params, stock, unfinished)
        write_text(unfinished / "README.md", model_card(model, head, notes))


def export_classifier(
    base: Model, stock: Stock, params: Params, classes: Sequence[str], folder: Path
) -> None:
    """For `AutoModelForSequenceClassification`. No classes means regression."""
    labels = dict(enumerate(classes or ["score"]))
    keys = {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
    if stock.warning:
        log.warning("%s", stock.warning)
    with _advice_if_unwritable(folder), whole_or_nothing(folder) as unfinished:
        _write(base, params, stock._replace(config=stock.config | keys), unfinished)


@contextlib.contextmanager
def _advice_if_unwritable(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{folder} could not be written ({cause}). Make room there or name another folder, "
            "and repeat the command."
        ) from None


def _write(model: Model, params: Params, stock: Stock, folder: Path) -> None:
    tokenizer = model.tokenizer
    tokenizer.save(folder, not model.objective.ends_text, model.trained_length)
    roles = {"bos_token_id": "start", "eos_token_id": "end", "pad_token_id": "pad"}
    roles |= stock.token_keys
    ids = {key: tokenizer.special(r) if tokenizer.has(r) else None for key, r in roles.items()}
    config = {"architectures": [stock.class_name], **ids, **stock.config, "dtype": "float32"}
    own = {"fingerprint": tokenizer.fingerprint, "vocab_size": model.architecture.vocab_size}
    config[SECTION] = stock.config.get(SECTION, {}) | {"tokenizer": own}
    if model.reordering:
        config[SECTION]["reordering"] = model.reordering._asdict()
    write_json(folder / "config.json", config)
    write_weights(folder, params, stock)


def _public(name: str) -> str:
    """A Hugging Face name as it is, and a path without the folders that it lies in."""
    if not name.startswith(("/", "~", ".", "gs://")) and name.count("/") < 2:
        return name
    parts = Path(name).parts
    is_checkpoint = len(parts) > 2 and parts[-1].isdecimal() and parts[-2] == checkpoints.WEIGHTS
    return "/".join(parts[-3:]) if is_checkpoint else Path(name).name


def _code(text: object) -> str:
    """Users' names stay text in Markdown."""
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def model_card(model: Model, head: str, notes: Sequence[str] = ()) -> str:
    architecture = model.architecture
    tag, kind = _TASKS[head]
    lines = [
        "---",
        "library_name: transformers",
        f"pipeline_tag: {tag}",
        "tags: [syntaxjax]",
        "---",
        f"# {_code(Path(model.name).name)}",
        "",
        f"A {'pre' if architecture.pre_norm else 'post'}-LayerNorm {architecture.family} model of "
        f"{architecture.layers} layers and width {architecture.width}, exported by syntaxjax "
        f"{__version__}. Load it with `AutoTokenizer` and `AutoModelFor{kind}LM`.",
    ]
    for note in notes:
        lines += ["", note]
    if model.reordering:
        lines += ["", _REORDERED_NOTE.format(model.reordering.in_words())]
    if model.objective.writes_text and (model.t5.relations or model.t5.tuned_prefix):
        lines += ["", _PREFIX_NOTE]
    if tuned := model.step_facts.get("finetuned"):
        lines += ["", f"Fine-tuned from {_code(tuned['from'])} on the task {_code(tuned['task'])}."]
    elif model.run is None:
        lines += ["", f"The weights are those of {_code(_public(model.name))}, unchanged."]
    else:
        lines += ["", "## Data", *_data(model, model.run), "", "## Objectives"]
        first = 1
        for stage in model.run.stages_until(model.step or 0):
            if first <= stage["until_step"]:
                lines.append(f"- Steps {first:,} to {stage['until_step']:,}:")
                lines += [f"  - {line}" for line in _objectives(model.run, stage)]
            first = stage["until_step"] + 1
        if not model.step:
            lines.append("- None yet: these are the initial weights.")
    return "\n".join(lines) + "\n"


def _data(model: Model, run: Run) -> list[str]:
    dataset, progress, values = run.record["dataset"], model.progress, run.values
    sources = [_code(Path(s["name"]).name) for s in dataset["sources"] if s["part"] == "train"]
    lines = [
        f"- {'Main' if run.other_datasets else 'Training'} text: {abridged(sources, 20)}; "
        f"{dataset['train']['whitespace_words']:,} words, counted by white space where the script "
        "has it.",
        f"- Words seen: {progress['words_seen']:,.0f} ({progress['tokens_seen']:,.0f} tokens, "
        f"{progress['epochs']:.2f} epochs{' of that text' if run.other_datasets else ''}), in "
        f"{model.step:,} steps with seed {values['seed']}.",
    ]
    lines += [f"- Derived: {_code(' '.join(step['description']))}" for step in run.derivations]
    lines += [f"- {sentence}" for sentence in mixture_in_words(run.record, progress, _code)]
    if packing := run.record.get("packing"):
        longest = int(min(packing["longest_segment"], progress.get("length_limit", math.inf)))
        lines.append(
            f"- Longest input seen: {longest} tokens. Later positions were not trained here."
        )
    if decay := values["optimizer.average_decay"]:
        lines.append(f"- The weights are a moving average over the steps, with decay {decay}.")
    if dataset["synthetic"]:
        lines.append(
            "- **The data is synthetic**, wholly or in part: generated, not natural language."
        )
    if parser := dataset["parser"]:
        pipeline = f"{_code(_public(parser['name']))} {_code(parser['version'])}"
        lines.append(f"- Tagged and parsed by the spaCy pipeline {pipeline}.")
        if words := parser.get(TRAINING_WORDS):
            total = words + sum(
                x["train"]["whitespace_words"] for x in (dataset, *run.other_datasets)
            )
            lines.append(
                f"- That pipeline was trained by syntaxjax on {words:,} words of a treebank, "
                f"punctuation included. With the training text, that is {total:,} words."
            )
        else:
            lines.append("- The words that trained that pipeline are unknown, and are not counted.")
    if dataset["tree_schemes"]:
        lines.append(f"- Trees: {' and '.join(dataset['tree_schemes'])}.")
    if pretrained := values["model.pretrained"]:
        parent = _code(_public(pretrained))
        lines.append(f"- Continued from {parent}, whose own data is not counted here.")
    return lines


def _objectives(run: Run, stage: Stage) -> list[str]:
    lines = []
    for component in stage["components"]:
        if component["type"] != "family":
            text = without_folders(component["description"])  # it may quote a key's value
            lines.append(f"The user's own: {_code(text)}" if component["source"] else text)
    if (kind := Identity.of(run.record, stage).values["data.false_syntax"]) != "none":
        lines.append(f"**This is a control**: the losses were given false syntax ({kind}).")
    return lines
