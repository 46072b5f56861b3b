"""A paragraph of methods, from what the runs recorded."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from syntaxjax.errors import abridged
from syntaxjax.finetuning.seeds import RESULTS
from syntaxjax.probes.base import Probe
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.storage.migrations.runs import FINETUNING_VERSION
from syntaxjax.storage.records import read_versioned
from syntaxjax.storage.study_folder import tuning_folder

_OPTIMISERS = {"adamw": "AdamW", "lamb": "LAMB", "muon": "Muon", "adafactor": "Adafactor"}
_WRONG_TREES = "each sentence had a false tree with the statistics of the corpus's trees"
_WRONG_TAGS = "tags were permuted among word types so that few stayed true"
_FALSE_SYNTAX = {
    "wrong": f"{_WRONG_TREES}, and {_WRONG_TAGS}",
    "wrong_trees": _WRONG_TREES,
    "wrong_tags": _WRONG_TAGS,
    "random": "each sentence had the tree of another of its length, and tags were permuted among "
    "word types of like frequency",
    "random_trees": "each sentence had the tree of another of its length",
    "chains": "each word's parent was the word before it",
    "permuted_tags": "tags were permuted among word types of like frequency",
}
_PRECISIONS = {"bfloat16_products": "float32 with bfloat16 matrix products"}
_PACKAGES = {"syntaxjax": "syntaxjax", "jax": "JAX", "flax": "Flax", "optax": "Optax"}


def methods_paragraph(comparison: Comparison) -> str:
    """What holds for some arms only is said with their names."""
    arms, sentences = comparison.arms, []
    topics = (_data, _model, _training, _objectives, _seeds, _fine_tuning, _scoring, _software)
    for describe in topics:
        said: dict[str, list[str]] = {}
        for arm in arms:
            for sentence in dict.fromkeys(describe(arm)):
                said.setdefault(sentence, []).append(arm.label)
        for sentence, labels in said.items():
            names = "" if len(labels) == len(arms) else f"{_listed(labels)}: "
            sentences.append(names + sentence)
    changed = comparison.changed_settings()
    if changes := [f"{arm} ({keys})" for arm, keys in changed.items() if keys]:
        sentences.append(f"The settings that differed from {arms[0].label}: {'; '.join(changes)}.")
    if sum(len(arm.runs) > 1 for arm in arms) > 1:  # one seed allows no test
        sentences.append(
            "Arms were compared by two-sided paired t-tests over their shared seeds. Where a "
            "measure gives it, the variance due to test items was added (Banerjee, 1960). Verdicts "
            "are at the 5% level, after Holm's correction for the comparisons on each measure."
        )
    return " ".join(sentences)


def _listed(items: Iterable[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _data(arm: Arm) -> Iterator[str]:
    dataset = arm.runs[0].run.record["dataset"]
    files = [Path(file["name"]).name for file in dataset["sources"] if file["part"] == "train"]
    kind = "synthetic " if dataset["synthetic"] else ""
    yield (
        f"The training text had {dataset['train']['whitespace_words']:,} {kind}words "
        f"({abridged(files, 5)})."
    )
    if parser := dataset["parser"]:
        yield f"It was tagged and parsed by spaCy's {parser['name']} {parser['version']}."


def _model(arm: Arm) -> Iterator[str]:
    run = arm.runs[0].run
    shape, start = run.record["architecture"], run.values["model.pretrained"]
    yield (
        f"The model was a {shape['family']} of {_counted(shape['layers'], 'layer')}, width "
        f"{shape['width']} and {shape['heads']} heads, with a vocabulary of "
        f"{shape['vocab_size']:,}, trained {f'on from {start}' if start else 'from scratch'}."
    )


def _training(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    keys = measured.run.values
    seen = "" if measured.words_seen is None else f" ({measured.words_seen:,.0f} words)"
    yield (
        f"Training took {_counted(measured.step, 'step')} of {keys['data.batch_size']} rows of "
        f"{keys['data.sequence_length']} tokens{seen}, with "
        f"{_OPTIMISERS[keys['optimizer.kind']]} at a peak learning rate of "
        f"{keys['optimizer.learning_rate']:g} ({keys['optimizer.decay']} schedule)."
    )
    if changes := [f"{step:,}" for step, _ in measured.run.earlier_settings]:
        yield f"Other settings held until step {changes[-1]}."
    if not arm.is_uniform:
        yield f"The seeds differ in their settings, and these are those of seed {measured.seed}."


def _seeds(arm: Arm) -> Iterator[str]:
    seeds = sorted(measured.seed for measured in arm.runs)
    yield f"The seeds were {_listed(seeds)}." if len(seeds) > 1 else f"The seed was {seeds[0]}."
    for status in dict.fromkeys(arm.absent.values()):
        absent = [seed for seed in arm.absent if arm.absent[seed] == status]
        yield f"Left out as {status}: {'seeds' if absent[1:] else 'seed'} {_listed(absent)}."


def _objectives(arm: Arm) -> Iterator[str]:
    run = arm.runs[0].run
    yield from (x["description"] for x in run.record["components"] if x["type"] != "family")
    if false := _FALSE_SYNTAX.get(run.values["data.false_syntax"]):
        yield f"As a control, {false}; probes used the true annotation."
    if shares := arm.unchanged_syntax():
        yield f"The false syntax equalled the true in {shares}."


def _fine_tuning(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    for task in measured.tuned:
        file = tuning_folder(measured.run.path, measured.step, task) / RESULTS
        if not file.is_file():  # the score outlives the folder, which may have been removed
            yield f"The settings of fine-tuning on {task} are no longer stored."
            continue
        recipe = read_versioned(file, FINETUNING_VERSION)
        examples = f"up to {recipe['limit']:,}" if recipe["limit"] else "all the"
        tests = recipe.get("test_limit")
        yield (
            f"Fine-tuning on {task} took {_counted(recipe['epochs'], 'epoch')} of {examples} "
            f"training examples, in batches of {recipe['batch_size']} at a learning rate of "
            f"{recipe['learning_rate']:g}{f', and was tested on up to {tests:,}' if tests else ''}."
        )


def _scoring(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    for probe in measured.run.catalogue.all(Probe):
        if record := measured.results.get(probe.name):
            yield from probe().methods_sentences(record.values)


def _software(arm: Arm) -> Iterator[str]:
    for measured in arm.runs:
        record = measured.run.record
        used = [f"{name} {record['versions'][key]}" for key, name in _PACKAGES.items()]
        for part in record["hardware"]:
            numbers = _PRECISIONS.get(part["dtype"], part["dtype"])
            yield f"We used {_listed(used)}, in {numbers}, on the device {part['device']}."
