"""What a run with several datasets read, in words, for its model card and a report's methods."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from syntaxjax.corpus.parsing.annotation import TRAINING_WORDS
from syntaxjax.errors import abridged
from syntaxjax.runs.record import RunRecord


def mixture_in_words(
    record: RunRecord, progress: Mapping[str, float], quoted: Callable[[str], str] = str
) -> Iterator[str]:
    """Sentences to follow one on the main dataset. `quoted` marks the names that users chose."""
    if "mixture" not in record or not (others := record["mixture"]["others"]):
        return
    names = ["the main text", *(f"the dataset {quoted(Path(x['path']).name)}" for x in others)]
    stages = [f"{names[n]} until step {step:,}" for n, step in record["mixture"]["stages"]]
    shares = [f"{100 * x:.3g}% from {names[n]}" for n, x in record["mixture"]["shares"]]
    if not stages or record["mixture"]["stages"][-1][1] < record["config"]["train"]["steps"]:
        stages.append(names[0] + (f", with rows mixed in: {', '.join(shares)}" if shares else ""))
    yield f"The model read {', then '.join(stages)}."

    for number, other in enumerate(others, start=1):
        name, words = names[number], other["train"]["whitespace_words"]
        files = [quoted(Path(x["name"]).name) for x in other["sources"] if x["part"] == "train"]
        kind, epochs = "synthetic " if other["synthetic"] else "", progress.get(f"epochs_{number}")
        seen = "" if epochs is None else f", and gave {epochs * words:,.0f} of the words seen"
        yield f"T{name[1:]} had {words:,} {kind}words ({abridged(files, 5)}){seen}."
        for derivation in other.get("derivations", ()):
            yield f"T{name[1:]} was derived: {quoted(' '.join(derivation['description']))}"
        if copies := other["sentences_left_out"]:
            yield f"Sentences of {name} that repeat held-out text were left out: {copies:,}."
        if parser := other["parser"]:
            trained = parser.get(TRAINING_WORDS)
            yield (
                f"The spaCy pipeline {quoted(Path(parser['name']).name)} parsed {name}. It was "
                f"trained on {f'{trained:,}' if trained else 'an unknown number of'} words."
            )
    total = sum(x["train"]["whitespace_words"] for x in (record["dataset"], *others))
    yield f"All the datasets together had {total:,} words."
