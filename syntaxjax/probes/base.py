"""A probe: a measurement of a model, with a headline figure and its control."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from syntaxjax.config.component import Component
from syntaxjax.config.keys import KeyValues
from syntaxjax.corpus.readers.files import files_under, hash_of_files
from syntaxjax.errors import UserError, require_choice
from syntaxjax.probes.plots import ArmResults, PlotOrTable

#: The data that a probe can need. `counts` is a corpus in which tokens are counted, and
#: `files` are those of a format that the probe reads itself.
DATA_KINDS = ("pairs", "treebank", "text", "counts", "files")
UNTRAINED = "untrained"
DIRECTIONS = ("higher", "lower")
#: For the kinds of file that have an item on each line, how many lines come before the items.
_HEADER_LINES = {".csv": 1, ".tsv": 1, ".txt": 0, ".jsonl": 0}

#: The help of the arguments that many probes have, for `with_help`.
COMMON_HELP = {
    "model": "A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.",
    "counts": "A corpus to count tokens in; by default the run's training text.",
    "scoring": "As for `pairs`.",
    "trailing_space": "Count the space after a word as part of it, and not that before it.",
    "control": "Whether to measure the untrained model too.",
    "seed": "The seed of the random draws.",
    "encoding": "The encoding of the input files.",
}
TEXT_HELP = COMMON_HELP | {
    "data": "Text files, a dataset, a list or a DataFrame; by default the run's held-out text.",
    "limit": "Use the first N sentences of files, or N evenly spaced ones of a dataset.",
}
TREE_HELP = TEXT_HELP | {"data": "CoNLL-U files or a dataset; by default the run's held-out trees."}

Function = TypeVar("Function", bound=Callable[..., object])


def with_help(shared: Mapping[str, str]) -> Callable[[Function], Function]:
    """Completes a docstring's `Args:`, which `--help` and the manual show, from `shared`."""

    def complete(function: Function) -> Function:
        description, _, section = (inspect.getdoc(function) or "").partition("\n\nArgs:\n")
        section, _, later_sections = section.partition("\n\n")
        written = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
        texts, arguments = {**shared, **dict(written)}, inspect.signature(function).parameters
        entries = [f"    {name}: {texts[name]}" for name in arguments if name in texts]
        function.__doc__ = "\n".join(
            [description, "", "Args:", *entries, "", later_sections]
        ).strip()
        return function

    return complete


class Headline(NamedTuple):
    """A number of a probe's result that gets a curve, a row and a verdict in a report.

    Args:
        key: Its key in the result.
        label: Its name in tables and on axes, with any unit in brackets.
        scale: What it is multiplied by there: 100 for a percentage.
        digits: How many decimals are shown.
        control: The result's key of what it should be read against. `untrained` measures the
            model's untrained weights, and an empty string means that there is no control.
        control_label: The control's name.
        onset: A name for the step at which its curve bends upwards, to have that marked.
        trials: If it is a share, the result's key of the number of items that it is a share of.
    """

    # These values are part of the hash of a user's probe, so a further field would change it.
    key: str
    label: str = ""
    scale: int = 1
    digits: int = 3
    control: str = UNTRAINED
    control_label: str = "Untrained"
    onset: str = ""
    trials: str = ""

    @property
    def control_key(self) -> str:
        return f"{UNTRAINED}_{self.key}" if self.control == UNTRAINED else self.control


class Probe(Component):
    """Subclass it to measure something of your own, in `eval`, `track`, training and studies.

    Attributes:
        name: What `eval`, `track --probes` and `probes.names` call it. Its class's docstring is
            its summary in `--help`.
        measure: A method from a model to a dictionary of results. Its further arguments are the
            flags of `eval NAME`. In training, `track` and studies, it is given those of `data`,
            `limit`, `counts` and `encoding` that it takes. For verdicts to count the noise of
            items, return the headline's `jackknife`, or else its 95% `interval` or its `trials`.
        needs: Which of `pairs`, `treebank`, `text` and `files` comes as `data`, if any; and
            `counts`, if its headline depends on them. Users name its files with
            `--files NAME=PATH`.
        also_reads: Which of `pairs`, `treebank` and `counts` it reads too, if the user names them.
            Each comes as the argument of that name.
        has_default_files: True if it runs without named `files` too. Its `data` is then None.
        reads_training_part: True if it reads more of a run's dataset than the held-out part, as
            to fit a classifier. Arms with other training text are then not compared on it.
        reorders_pairs: True if it scores its pairs with `minimal_pairs` or `score_pairs`, which put
            them in the word order of a model of a reordered language. If not, such a model's
            result is marked as not comparable.
        headline: The number that reports compare.
        further_headlines: Other numbers of the result, each with its own row and curve. The noise
            of one is under `KEY_jackknife` or `KEY_interval`. A result may lack some of them.
        better: By a headline's key, whether `higher` or `lower` is better. A search needs it.
        comparable: Keys of the result that must agree, besides the probe's data and settings,
            for two results to be averaged or compared.
        may_differ: Keys of the result in which two arms may differ, such as the scoring. A report
            still compares them, and names the difference.
        commands: Where it can run. `track` includes training.
        in_every_study: Whether a study measures it unasked, on each run's last weights.
        suits_t5: False if a study leaves it out for a model that writes text.
        in_all: Whether `all` includes it, in `track` and in training.
        has_verdict: False if its headline gets a curve, but cannot be compared between arms.
        rank: Reports show probes of a lower rank first.
        section: The title in a report under which its figures stand.
        version: Raised when a change to a shipped probe changes its figures, so that stored ones
            are measured again. A probe of your own is known by its source instead.
        reads_weights: False if `measure` takes a run's folder, and needs no model loaded.
    """

    component_type = "probe"
    measure: ClassVar[Callable[..., Mapping[str, Any]]]
    needs: ClassVar[Sequence[str]] = ()
    also_reads: ClassVar[Sequence[str]] = ()
    has_default_files: ClassVar[bool] = False
    reads_training_part: ClassVar[bool] = False
    reorders_pairs: ClassVar[bool] = False
    headline: ClassVar[Headline | None] = None
    further_headlines: ClassVar[Sequence[Headline]] = ()
    better: ClassVar[Mapping[str, str]] = {}
    comparable: ClassVar[Sequence[str]] = ()
    may_differ: ClassVar[Sequence[str]] = ()
    commands: ClassVar[Sequence[str]] = ("eval", "track")
    in_every_study: ClassVar[bool] = True
    suits_t5: ClassVar[bool] = True
    in_all: ClassVar[bool] = True
    has_verdict: ClassVar[bool] = True
    rank: ClassVar[int] = 100
    section: ClassVar[str] = "Further probes"
    version: ClassVar[int] = 1
    reads_weights: ClassVar[bool] = True

    @classmethod
    def check_definition(cls) -> None:
        if not hasattr(cls, "measure"):
            raise UserError(f"The probe {cls.name} must define measure(self, model, ...).")
        if isinstance(cls.needs, str):
            raise UserError(f"needs of {cls.name} must be a tuple. Add brackets and a comma.")
        for kind in cls.needs:
            require_choice(f"What the probe {cls.name} needs", kind, DATA_KINDS)
        if not set(cls.also_reads) <= {"pairs", "treebank", "counts"}:
            raise UserError(
                f"also_reads of {cls.name} must be a tuple of pairs, treebank or counts."
            )
        if cls.fields():
            raise UserError(f"The probe {cls.name} has a field. Make it an argument of measure().")
        further = cls.further_headlines
        if not all(isinstance(x, Headline) for x in further) or (further and not cls.headline):
            raise UserError(
                f"further_headlines of {cls.name} must be a tuple of Headlines, beside a headline."
            )
        if not isinstance(cls.better, Mapping):
            raise UserError(f'better of {cls.name} must be like {{"accuracy": "higher"}}.')
        for key, direction in cls.better.items():
            require_choice(f"A key in better of {cls.name}", key, [x.key for x in cls().headlines])
            require_choice(f"What is better for {cls.name}", direction, DIRECTIONS)

    @property
    def headlines(self) -> list[Headline]:
        return [self.headline, *self.further_headlines] if self.headline else []

    def follows_word_order(self) -> bool:
        """Whether a model of a reordered language gets all its sentences in that order."""
        reads_pairs = "pairs" in (*self.needs, *self.also_reads)
        if "files" in self.needs or (reads_pairs and not self.reorders_pairs):
            return False
        return bool({*self.needs} - {"counts"})  # any other may have sentences in its code

    @property
    def required_data(self) -> list[str]:
        """Those of `needs` that it has no data of its own for."""
        return [kind for kind in self.needs if not (kind == "files" and self.has_default_files)]

    def suits(self, run_config: KeyValues, writes_text: bool) -> bool:
        """Whether a study should measure it on a run with these dotted config keys."""
        return self.suits_t5 or not writes_text

    def study_options(self, limit: int | None) -> dict[str, int | None]:
        """Arguments of `measure` on a run's last weights. `limit` is the study's; None is all."""
        if {"pairs", "files"} & set(self.needs) or limit is None:
            return {"limit": limit}
        return {"limit": 10 * limit}  # a study's limit counts the pairs of one paradigm

    def parts(self, data: Any) -> Collection[str]:
        """The names of the parts of its data, such as paradigms, that a measure can be kept to."""
        return ()

    def restricted(self, result: Mapping[str, Any], parts: Collection[str]) -> dict[str, Any]:
        """A result's headlines and their noise, on those parts alone. Empty if it cannot tell."""
        return {}

    def item_texts(self, path: Path) -> Iterable[str]:
        """A text for each item of its `files`, so that a search's items are never reported.

        By default an item is a line of a table, of text or of JSON Lines, or any other file whole.
        """
        for file in files_under(path):
            kind = file.suffix.lower()
            if kind in _HEADER_LINES:
                lines = file.read_text("utf-8-sig", errors="replace").splitlines()
                yield from filter(None, map(str.strip, lines[_HEADER_LINES[kind] :]))
            else:
                yield f"the whole of a file, with the hash {hash_of_files(file)}"

    def figures(self, arms: Sequence[ArmResults]) -> Iterable[PlotOrTable]:
        """Its own plots and tables for a report, from each arm's results by seed."""
        return ()

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterable[str]:
        """What a report's paragraph of methods says about how this result was measured."""
        return ()
