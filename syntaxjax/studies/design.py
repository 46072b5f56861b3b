"""A study's design: its arms and seeds, and the config of each run."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import execute_config_file, load_config, override
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.measures import MeasureLike
from syntaxjax.evaluation.request import DEFAULT_LIMIT
from syntaxjax.finetuning.seeds import require_seeds
from syntaxjax.reports.arms import require_labels
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.results import ProbeArguments
from syntaxjax.studies.grids import Search

REPORT_FOLDER, SEARCH_FOLDER, DATA_FOLDER = "report", "search", "data"
#: These stand among an arm's config keys.
ARGUMENTS, DERIVE = "probe_arguments", "derive"
FILTER_KEYS = ("remove", "keep")
_DERIVATION_KEYS = (*FILTER_KEYS, "size_of", "reorder", "seed")
_SAME_SIZE = "size"  # the kind of a filter's control


@dataclasses.dataclass(frozen=True)
class Design:
    """docs/studies.md describes the fields. The first arm is the baseline."""

    arms: Mapping[str, KeyValues]
    config: str = "mlm:tiny"
    overrides: KeyValues = dataclasses.field(default_factory=dict)
    seeds: Sequence[int] = (0, 1, 2)
    question: str = ""
    limit: int = DEFAULT_LIMIT
    finetune: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    components: References = ()
    probes: Sequence[str] = ()
    pairs: PairData | None = None
    files: Mapping[str, PathLike] = dataclasses.field(default_factory=dict)
    references: Sequence[str] = ()
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    controls: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by control, its arm
    primary: "MeasureLike | None" = None
    measures: Sequence[MeasureLike] = ()
    search: Search | None = None
    data: Callable[[Path], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        settings = [*self.arms.values()] if isinstance(self.arms, Mapping) else []
        if not settings or not all(isinstance(keys, Mapping) for keys in settings):
            raise UserError('A study\'s arms must be like {"baseline": {}, "NAME": {KEY: VALUE}}.')
        self._check_derivations()
        makes_data = self.data or any(map(self.derivation_of, self.arms))
        in_use = {REPORT_FOLDER: True, SEARCH_FOLDER: self.search, DATA_FOLDER: makes_data}
        for names in (self.arms, self.finetune):
            _require_folder_names(names, [name for name, is_used in in_use.items() if is_used])
        if any("seed" in keys for keys in (self.overrides, *settings)):
            raise UserError("A study sets each run's seed. Name them with --seeds.")
        require_labels(self.labels)
        require_seeds(self.seeds)
        if self.limit < 0:
            raise UserError(f"limit is {self.limit}, but must not be negative.")
        if isinstance(self.measures, str) or not isinstance(self.measures, Sequence):
            raise UserError('A study\'s measures must be a list, such as ["pairs.margin"].')
        if self.data is not None and not callable(self.data):
            raise UserError(
                "A study's data must be a function that makes it in a folder. Name a dataset that "
                "exists with the config key data.path."
            )

    def _check_derivations(self) -> None:
        for arm in self.arms:
            if not isinstance(options := self.keys_of(arm).get(DERIVE, {}), Mapping):
                raise UserError(f'The derive of {arm} must be like {{"remove": "passive"}}.')
            for key in options:
                require_choice(f"A key in the derive of {arm}", key, _DERIVATION_KEYS)
            searched = self._searched(arm)
            if DERIVE in searched or (options and "data.path" in searched):
                raise UserError(f"The search of {arm} cannot vary derived data. Add arms for that.")

    def derivation_of(self, arm: str) -> dict[str, Any]:
        """The arguments of `derive`, if the arm changes its data."""
        options = self.keys_of(arm).get(DERIVE, {})
        return {key: value for key, value in options.items() if value is not None}

    def with_overrides(self, overrides: KeyValues) -> "Design":
        """An arm's own settings still win, or an override could make all arms the same."""
        for key in overrides:
            if all(key in self.arms[arm] or key in self._searched(arm) for arm in self.arms):
                raise UserError(f"Every arm sets {key}, so overriding it would have no effect.")
        return dataclasses.replace(self, overrides={**self.overrides, **overrides})

    def _searched(self, arm: str) -> set[str]:
        """The keys whose values a search chooses for it."""
        search, arm = self.search, self.true_arm(arm)
        return {*search.arms[arm], *search.inherited_keys(arm)} if search else set()

    def true_arm(self, arm: str) -> str:
        """For a control, the arm that it is the control of. Any other arm is its own."""
        return self.controls.get(arm, arm)

    def with_keys(self, by_arm: Mapping[str, KeyValues]) -> "Design":
        """Those arms get these keys too, and so do their controls that are given none."""
        arms = {
            arm: {**keys, **by_arm.get(arm, by_arm.get(self.true_arm(arm), {}))}
            for arm, keys in self.arms.items()
        }
        return dataclasses.replace(self, arms=arms)

    def in_folder(self, folder: Path) -> "Design":
        """`{study}` in a value stands for the folder, so that an arm can name another's run."""
        arms = {arm: _filled(keys, "{study}", str(folder)) for arm, keys in self.arms.items()}
        overrides = _filled(self.overrides, "{study}", str(folder))
        return dataclasses.replace(self, arms=arms, overrides=overrides)

    def keys_of(self, arm: str) -> dict[str, Any]:
        """All that the design sets for the arm's training."""
        keys = {**self.overrides, **self.arms[arm]}
        return {key: value for key, value in keys.items() if key != ARGUMENTS}

    def arguments_of(self, arm: str) -> ProbeArguments:
        arguments: dict[str, dict[str, Any]] = {}
        for source in (self.overrides, self.arms[arm]):
            given = source.get(ARGUMENTS, {})
            by_probe = given.values() if isinstance(given, Mapping) else [given]
            if not all(isinstance(of_probe, Mapping) for of_probe in by_probe):
                raise UserError(f'{ARGUMENTS} must be like {{"pairs": {{"scoring": "causal"}}}}.')
            for probe, of_probe in given.items():
                arguments.setdefault(probe, {}).update(of_probe)
        return arguments

    def config_of(self, arm: str, seed: int) -> ConfigDict:
        """`{seed}` in a value stands for the seed, so that each can have a parent of its own."""
        values: dict[str, Any] = self.keys_of(arm) | {"seed": seed}
        values.pop(DERIVE, None)  # the study turns it into a `data.path`
        config = load_config(values.pop("config", self.config), {"components": self.components})
        for source in (self.overrides, self.arms[arm]):
            config = override(config, {"components": source.get("components", ())})
        return override(config, _filled(values, "{seed}", str(seed)))


def _filled(keys: KeyValues, placeholder: str, text: str) -> dict[str, Any]:
    filled = dict(keys)
    for key, value in keys.items():
        if isinstance(value, str | os.PathLike):
            filled[key] = os.fspath(value).replace(placeholder, text)
    return filled


def _require_folder_names(names: Collection[str], reserved: Sequence[str]) -> None:
    taken = set(reserved)
    for name in map(str, names):
        if not re.fullmatch(r"\w[\w.+-]*", name) or name.lower() in taken:
            raise UserError(
                f"{name!r} cannot name a folder of a study. Use letters, digits and _.+-, "
                f"differ in more than case, and avoid {' and '.join(map(repr, reserved))}."
            )
        taken.add(name.lower())


def load_design(design: str | Mapping[str, Any], random_controls: Collection[str] = ()) -> Design:
    """From a shipped name, `FILE.py[:VARIANT]`, or the dictionary that such a file gives.

    The arms in `random_controls` have stored runs with `random` false syntax, and keep that kind.
    """
    if not isinstance(design, Mapping):
        design = execute_config_file(str(design), "study", Mapping, "a dictionary")
    for key in design:
        require_choice("A study's key", key, [field.name for field in dataclasses.fields(Design)])
    values: dict[str, Any] = {"arms": {}, **design}
    controls, search = values.pop("controls", ()), values.pop("search", None)
    plan = Design(**values)
    if search is not None:
        plan = dataclasses.replace(plan, search=Search.of(search, plan.arms))
    plan = _with_controls(plan, controls, random_controls)
    for name in plan.labels:
        require_choice("The arm of a label", name, plan.arms)
    return plan


def _with_controls(
    plan: Design,
    controls: str | Sequence[str] | Mapping[str, str],
    random_controls: Collection[str],
) -> Design:
    """After each named arm, ARM_control, of any kind that is given.

    By default a filtered arm's has as many random sentences, and any other's has false syntax.
    """
    names = [controls] if isinstance(controls, str) else list(controls)
    for name in names:
        require_choice("The arm of a control", name, plan.arms)
        if f"{name}_control" in plan.arms:
            raise UserError(f"The study has an arm {name}_control already. Rename it.")
    arms, labels = {}, dict(plan.labels)
    for name, settings in plan.arms.items():
        arms[name] = settings
        if name in names:
            usual = "random" if f"{name}_control" in random_controls else "wrong"
            usual = _SAME_SIZE if plan.derivation_of(name).keys() & FILTER_KEYS else usual
            kind = controls[name] if isinstance(controls, Mapping) else usual
            arms[f"{name}_control"] = {**settings, **_keys_of_control(plan, name, kind)}
            if name in labels:
                labels.setdefault(f"{name}_control", f"{labels[name]} (control)")
    true_arms = {f"{name}_control": name for name in names}
    return dataclasses.replace(plan, arms=arms, labels=labels, controls=true_arms)


def _keys_of_control(plan: Design, arm: str, kind: str) -> KeyValues:
    if kind != _SAME_SIZE:
        return {"data.false_syntax": kind}
    options = plan.derivation_of(arm)
    if not options.keys() & FILTER_KEYS:
        raise UserError(f"The arm {arm} filters no sentences, so it has no control of its size.")
    unfiltered = {key: value for key, value in options.items() if key not in FILTER_KEYS}
    return {DERIVE: unfiltered | {"size_of": arm}}
