"""A paper's methods, from what the runs recorded."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from syntaxjax.errors import abridged
from syntaxjax.evaluation.measures import Measure, in_a_sentence
from syntaxjax.finetuning.seeds import RESULTS
from syntaxjax.probes.base import Probe
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.phrases import counted, listed, measure_name
from syntaxjax.reports.summary import Findings
from syntaxjax.runs.mixture_text import mixture_in_words
from syntaxjax.storage.migrations.runs import FINETUNING_VERSION
from syntaxjax.storage.records import read_versioned
from syntaxjax.storage.study_folder import SearchRecord, tuning_folder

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
_MOST_PARTS = 20  # of a measure, that are named
_PRECISIONS = {"bfloat16_products": "float32 with bfloat16 matrix products"}
_PACKAGES = {"syntaxjax": "syntaxjax", "jax": "JAX", "flax": "Flax", "optax": "Optax"}


def methods_text(comparison: Comparison, findings: Sequence[Findings]) -> str:
    """Paragraphs on training, the arms, any search, the measures, and the tests."""
    arms = comparison.arms
    paragraphs = [
        _by_arm(arms, _data, _mixture, _model, _objective, _training, _seeds, _software),
        [*_by_arm(arms, _losses, _false_syntax), *_differences(comparison)],
        list(_search(comparison)),
        [*_measures(comparison, findings), *_by_arm(arms, _fine_tuning, _scoring)],
        list(_tests(findings)),
    ]
    return "\n\n".join(" ".join(sentences) for sentences in paragraphs if sentences)


def _by_arm(arms: Sequence[Arm], *topics: Callable[[Arm], Iterator[str]]) -> list[str]:
    """What holds for some arms only is said with their names."""
    said: dict[str, list[str]] = {}
    for describe in topics:
        for arm in arms:
            for sentence in dict.fromkeys(describe(arm)):
                said.setdefault(sentence, []).append(arm.label)
    return [
        sentence if len(labels) >= len(arms) else f"For {listed(labels)}, {in_a_sentence(sentence)}"
        for sentence, labels in said.items()
    ]


def _data(arm: Arm) -> Iterator[str]:
    dataset = arm.runs[0].run.record["dataset"]
    train, dev = (
        abridged(
            [Path(file["name"]).name for file in dataset["sources"] if file["part"] == part], 5
        )
        for part in ("train", "dev")
    )
    dev = "in other files with the same names" if dev == train else dev
    kind = "synthetic " if dataset["synthetic"] else ""
    text = "main text" if arm.runs[0].run.other_datasets else "training text"
    yield f"The {text} had {dataset['train']['whitespace_words']:,} {kind}words ({train})."
    yield from (file["description"] for file in dataset["sources"] if "description" in file)
    for derivation in arm.runs[0].run.derivations:
        yield from derivation["description"]
    if arm.runs[0].run.reordering:
        yield "Held-out text and any minimal pairs were reordered in the same way."
    if parser := dataset["parser"]:
        yield f"The text was tagged and parsed by spaCy's {parser['name']} {parser['version']}."
    if dev:
        yield f"The held-out text was {dev}."
    elif any("dev_cross_entropy" in line for line in arm.runs[0].history.log):
        yield f"The held-out text was a further part of {train}, which was not trained on."


def _mixture(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    progress = next((line for line in reversed(measured.history.log) if "words_seen" in line), {})
    yield from mixture_in_words(measured.run.record, progress)


def _model(arm: Arm) -> Iterator[str]:
    run = arm.runs[0].run
    shape, start = run.record["architecture"], run.values["model.pretrained"]
    yield (
        f"The model had the {shape['family']} architecture, with "
        f"{counted(shape['layers'], 'layer')} of width {shape['width']}, "
        f"{counted(shape['heads'], 'head')} and a vocabulary of {shape['vocab_size']:,}, and was "
        f"trained {f'on from {start}' if start else 'from scratch'}."
    )


def _training(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    keys = measured.run.values
    seen = ""
    if measured.words_seen is not None:  # rounded, since each seed and arm reads other words
        seen = f" (about {float(f'{measured.words_seen:.3g}'):,.0f} words)"
    yield (
        f"Training took {counted(measured.step, 'step')} of {keys['data.batch_size']} rows of "
        f"{keys['data.sequence_length']} tokens{seen}, with "
        f"{_OPTIMISERS[keys['optimizer.kind']]} at a peak learning rate of "
        f"{keys['optimizer.learning_rate']:g} ({keys['optimizer.decay']} schedule)."
    )
    if changes := [f"{step:,}" for step, _ in measured.run.earlier_settings]:
        yield f"Other settings held until step {changes[-1]}."
    if not arm.is_uniform:
        yield f"The seeds differ in their settings, and these are those of seed {measured.seed}."


def _seeds(arm: Arm) -> Iterator[str]:
    seeds = [measured.seed for measured in arm.runs]
    yield f"The {'seeds were' if seeds[1:] else 'seed was'} {_seed_list(seeds)}."
    for status in dict.fromkeys(arm.absent.values()):
        absent = [seed for seed in arm.absent if arm.absent[seed] == status]
        noun, verb = ("Seeds", "were") if absent[1:] else ("Seed", "was")
        yield f"{noun} {_seed_list(absent)} {verb} left out as {status}."


def _seed_list(seeds: Sequence[int]) -> str:
    is_a_range = len(seeds) > 3 and max(seeds) - min(seeds) + 1 == len(seeds)
    return f"{min(seeds)} to {max(seeds)}" if is_a_range else listed(sorted(seeds))


def _descriptions(arm: Arm, component_type: str) -> Iterator[str]:
    """A component that does not describe itself lists all its keys, those without a value too."""
    for component in arm.runs[0].run.record["components"]:
        if component["type"] == component_type:
            text = re.sub(
                r"(?<=[:,]) \w+ (None|\(\)|\[\]|)(,|(?=\.$))", "", component["description"]
            )
            text = re.sub(r"^(\w+): (?=\w+ )", r"\1, with ", re.sub(r"[:,]\.$", ".", text))
            yield in_a_sentence(text)


def _objective(arm: Arm) -> Iterator[str]:
    return (f"The objective was {text}" for text in _descriptions(arm, "objective"))


def _losses(arm: Arm) -> Iterator[str]:
    return (f"The loss included {text}" for text in _descriptions(arm, "loss"))


def _false_syntax(arm: Arm) -> Iterator[str]:
    if false := _FALSE_SYNTAX.get(arm.runs[0].run.values["data.false_syntax"]):
        yield f"The syntax in training was false: {false}. Probes used the true annotation."
    if shares := arm.unchanged_syntax():
        yield f"The false syntax equalled the true in {shares}."


def _differences(comparison: Comparison) -> Iterator[str]:
    """A control has its arm's settings."""
    changed = comparison.changed_settings()
    labels = [arm.label for arm in comparison.arms[1:] if not comparison.is_control(arm)]
    if changes := "; ".join(f"{label} ({changed[label]})" for label in labels if changed[label]):
        yield f"These settings differed from {comparison.arms[0].label}: {changes}."


def search_measure(search: SearchRecord, comparison: Comparison) -> str:
    """The name of what it chose by."""
    measure = Measure.of(search["measure"])
    scores = (measure.score(measured) for _, measured in comparison.runs())
    label = next((score.headline.label for score in scores if score), measure.label or measure.name)
    return measure_name(label)


def _search(comparison: Comparison) -> Iterator[str]:
    searches = {arm.label: arm.search for arm in comparison.arms if arm.search}
    if not searches:
        return

    def procedure(arm: Arm) -> Iterator[str]:
        search = searches[arm.label]
        seeds, share = search["seeds"], search["length"]
        length = "the full length" if share == 1 else f"{share:.0%} of the steps"
        yield (
            f"A search trained {counted(len(search['candidates']), 'candidate')} for {length}, "
            f"each with {counted(len(seeds), 'seed')} ({_seed_list(seeds)}), and chose by "
            f"{search_measure(search, comparison)} on tuning items ({search['items']})."
        )

    sentences = _by_arm([arm for arm in comparison.arms if arm.search], procedure)
    untuned = [x.label for x in comparison.arms if not (x.search or comparison.is_control(x))]
    yield from sentences
    yield "Neither the search's seeds nor its items are among those reported."
    if untuned:
        yield f"There was no search for {listed(untuned)}."
    elif len(sentences) == 1 and len(searches) > 1:
        yield "Every arm had this same budget, the baseline included."
    for label, search in searches.items():
        candidates, choices = [candidate["keys"] for candidate in search["candidates"]], []
        for key, chosen in candidates[search["chosen"]].items():
            tried = listed(dict.fromkeys(_in_words(keys.get(key)) for keys in candidates))
            edge = ", at the edge of its range" if key in search["at_edge"] else ""
            choices.append(f"{key} {_in_words(chosen)} (of {tried}{edge})")
        tie = ", the first of several that scored equally" if search["ties"] else ""
        yield f"For {label}, it chose {listed(choices or ['the settings as they were'])}{tie}."
    if heirs := {label: x["inherited"] for label, x in searches.items() if x.get("inherited")}:
        yield (
            f"The baseline's choice of {listed(next(iter(heirs.values())))} was also used for "
            f"{listed(heirs)}, though not in the search."
        )
    if any(arm.search for arm, _ in comparison.controls):
        yield "Each control took its arm's choice."


def _in_words(value: object) -> str:
    return "unset" if value is None else str(value)


def _measures(comparison: Comparison, findings: Sequence[Findings]) -> Iterator[str]:
    if not comparison.primary:
        yield "No primary measure was declared, so all comparisons are exploratory."
    for of_measure in findings:
        name, definition = measure_name(of_measure.measure.name), of_measure.measure.definition
        if of_measure.measure.is_primary:
            late = comparison.primary_is_late
            when = "chosen after results were seen" if late else "declared before any result"
            items = f", on {of_measure.items}" if of_measure.items else ""
            yield f"The primary measure, {when}, was {name}{items}. Any other is exploratory."
        # A label may leave these out.
        only = definition.only
        parts = only if len(only) <= _MOST_PARTS else [f"{len(only)} parts of its data"]
        details = [f"was taken on {listed(parts)} alone"] if only else []
        if definition.last > 1:
            details.append(f"is a mean over the last {definition.last} points of each run's curve")
        if definition.threshold is not None:
            bound = "or less" if definition.better == "lower" else "or more"
            details.append(f"counts the seeds that scored {definition.threshold:g} {bound}")
        if details and (definition.label or definition.only[2:]):
            yield f"The measure “{name}” {listed(details)}."


def _tests(findings: Sequence[Findings]) -> Iterator[str]:
    tested = [x for x in findings if any(row.p is not None for row in (*x.rows, *x.controls))]
    if any(not x.measure.is_share_of_seeds for x in tested):
        yield "Arms were compared by two-sided paired t-tests over their shared seeds."
    if any("items" in row.noise for x in tested for row in x.rows):
        yield "Where a measure gives it, the variance due to test items was added (Banerjee, 1960)."
    if any(x.measure.is_share_of_seeds for x in tested):
        yield "Shares of seeds were compared by McNemar's exact test, two-sided."
    if tested:
        controls = " and with the controls" if any(x.controls for x in tested) else ""
        yield (
            "Verdicts are at the 5% level, after Holm's correction, on each measure, for all its "
            f"comparisons with the baseline{controls}."
        )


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
            f"Fine-tuning on {task} took {counted(recipe['epochs'], 'epoch')} of {examples} "
            f"training examples, in batches of {recipe['batch_size']} at a learning rate of "
            f"{recipe['learning_rate']:g}{f', and was tested on up to {tests:,}' if tests else ''}."
        )


def _scoring(arm: Arm) -> Iterator[str]:
    measured = arm.runs[0]
    for probe in measured.run.catalogue.all(Probe):
        if record := measured.results.get(probe.name):
            sentences = list(probe().methods_sentences(record.values))
            if (
                not sentences
                and record.headline
                and (path := measured.request.files.get(probe.name))
            ):
                name = measure_name(record.headline.label)
                sentences = [f"The test items for {name} were those of {Path(path).name}."]
            yield from sentences


def _software(arm: Arm) -> Iterator[str]:
    for measured in arm.runs:
        record = measured.run.record
        used = [f"{name} {record['versions'][key]}" for key, name in _PACKAGES.items()]
        for part in record["hardware"]:
            numbers = _PRECISIONS.get(part["dtype"], part["dtype"])
            device = "a CPU" if part["device"] == "cpu" else part["device"]
            yield f"We used {listed(used)}, in {numbers}, on {device}."
