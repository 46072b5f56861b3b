"""The model card of an export."""

import math
from collections.abc import Sequence
from pathlib import Path

from syntaxjax import __version__
from syntaxjax.corpus.parsing.annotation import TRAINING_WORDS
from syntaxjax.errors import abridged
from syntaxjax.runs.loading import Model
from syntaxjax.runs.record import Identity, Stage
from syntaxjax.runs.run import Run

#: By the kind of head: the Hub's tag, and the word in `AutoModelFor...LM`.
_TASKS = {
    "masked": ("fill-mask", "Masked"),
    "causal": ("text-generation", "Causal"),
    "seq2seq": ("text-generation", "Seq2Seq"),
}
_PREFIX_NOTE = (
    "STEP's prefix is in `prefix.safetensors`, which transformers does not read. A fine-tuned "
    "model needs `prefix.weight` put before its `inputs_embeds`; `syntaxjax generate` does that."
)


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
        f"{__version__}. Load it with `AutoTokenizer` and "
        f"`AutoModelFor{kind}LM`.",
    ]
    for note in notes:
        lines += ["", note]
    if model.objective.writes_text and (model.t5.relations or model.t5.tuned_prefix):
        lines += ["", _PREFIX_NOTE]
    if tuned := model.step_facts.get("finetuned"):
        lines += ["", f"Fine-tuned from {_code(tuned['from'])} on the task {_code(tuned['task'])}."]
    elif model.run is None:
        lines += ["", f"The weights are those of {_code(model.name)}, unchanged."]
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
        f"- Training text: {abridged(sources, 20)}; {dataset['train']['whitespace_words']:,} "
        "words, counted by white space where the script has it.",
        f"- Words seen: {progress['words_seen']:,.0f} ({progress['tokens_seen']:,.0f} tokens, "
        f"{progress['epochs']:.2f} epochs), in {model.step:,} steps with seed {values['seed']}.",
    ]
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
        pipeline = f"{_code(parser['name'])} {_code(parser['version'])}"
        lines.append(f"- Tagged and parsed by the spaCy pipeline {pipeline}.")
        if words := parser.get(TRAINING_WORDS):
            total = words + dataset["train"]["whitespace_words"]
            lines.append(
                f"- That pipeline was trained by syntaxjax on {words:,} words of a treebank, "
                f"punctuation included. With the training text, that is {total:,} words."
            )
        else:
            lines.append("- The words that trained that pipeline are unknown, and are not counted.")
    if dataset["tree_schemes"]:
        lines.append(f"- Trees: {' and '.join(dataset['tree_schemes'])}.")
    if pretrained := values["model.pretrained"]:
        lines.append(f"- Continued from {_code(pretrained)}, whose own data is not counted here.")
    return lines


def _objectives(run: Run, stage: Stage) -> list[str]:
    lines = []
    for component in stage["components"]:
        if component["sort"] != "family":
            text = component["description"]
            lines.append(f"The user's own: {_code(text)}" if component["source"] else text)
    if (kind := Identity.of(run.record, stage).values["data.false_syntax"]) != "none":
        lines.append(f"**This is a control**: the losses were given false syntax ({kind}).")
    return lines
