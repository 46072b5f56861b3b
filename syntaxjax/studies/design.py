"""A study's design: its arms and seeds, and the config of each run."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import execute_config_file, load_config, override
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.request import DEFAULT_LIMIT
from syntaxjax.finetuning.seeds import require_seeds
from syntaxjax.reports.arms import require_labels
from syntaxjax.storage.paths import PathLike

REPORT_FOLDER = "report"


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
    files: Mapping[str, PathLike] = dataclasses.field(default_factory=dict)
    references: Sequence[str] = ()
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = [*self.arms.values()] if isinstance(self.arms, Mapping) else []
        if not settings or not all(isinstance(keys, Mapping) for keys in settings):
            raise UserError('A study\'s arms must be like {"baseline": {}, "NAME": {KEY: VALUE}}.')
        for names in (self.arms, self.finetune):
            taken = {REPORT_FOLDER}
            for name in map(str, names):  # each names a folder
                if not re.fullmatch(r"\w[\w.+-]*", name) or name.lower() in taken:
                    raise UserError(
                        f"{name!r} cannot name a folder of a study. Use letters, digits and _.+-, "
                        f"differ in more than case, and avoid {REPORT_FOLDER!r}."
                    )
                taken.add(name.lower())
        if any("seed" in keys for keys in (self.overrides, *settings)):
            raise UserError("A study sets each run's seed. Name them with --seeds.")
        require_labels(self.labels)
        require_seeds(self.seeds)
        if self.limit < 0:
            raise UserError(f"limit is {self.limit}, but must not be negative.")

    def with_arms(self, names: Sequence[str]) -> "Design":
        for name in names:
            require_choice("An arm", name, self.arms)
        return dataclasses.replace(self, arms={name: self.arms[name] for name in names})

    def with_overrides(self, overrides: KeyValues) -> "Design":
        """An arm's own settings still win, or an override could make all arms the same."""
        for key in overrides:
            if all(key in arm for arm in self.arms.values()):
                raise UserError(f"Every arm sets {key}, so overriding it would have no effect.")
        return dataclasses.replace(self, overrides={**self.overrides, **overrides})

    def config_of(self, arm: str, seed: int) -> ConfigDict:
        """`{seed}` in a value stands for the seed, so that each can have a parent of its own."""
        of_arm = dict(self.arms[arm])
        config = load_config(of_arm.pop("config", self.config), {"components": self.components})
        for source in (self.overrides, of_arm):
            config = override(config, {"components": source.get("components", ())})
        values = {**self.overrides, **of_arm, "seed": seed}
        for key, value in values.items():
            if isinstance(value, str | os.PathLike):
                values[key] = os.fspath(value).replace("{seed}", str(seed))
        return override(config, values)


def load_design(design: str | Mapping[str, Any], random_controls: Collection[str] = ()) -> Design:
    """From a shipped name, `FILE.py[:VARIANT]`, or the dictionary that such a file gives.

    The arms in `random_controls` have stored runs with `random` false syntax, and keep that kind.
    """
    if not isinstance(design, Mapping):
        design = execute_config_file(str(design), "study", Mapping, "a dictionary")
    keys = [*(field.name for field in dataclasses.fields(Design)), "controls"]
    for key in design:
        require_choice("A study's key", key, keys)
    values: dict[str, Any] = {"arms": {}, **design}
    controls = values.pop("controls", ())
    plan = _with_controls(Design(**values), controls, random_controls)
    for name in plan.labels:
        require_choice("The arm of a label", name, plan.arms)
    return plan


def _with_controls(
    plan: Design,
    controls: str | Sequence[str] | Mapping[str, str],
    random_controls: Collection[str],
) -> Design:
    """After each named arm, ARM_control: the same with false syntax, of any kind that is given."""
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
            kind = controls[name] if isinstance(controls, Mapping) else usual
            arms[f"{name}_control"] = {**settings, "data.false_syntax": kind}
            if name in labels:
                labels.setdefault(f"{name}_control", f"{labels[name]} (control)")
    return dataclasses.replace(plan, arms=arms, labels=labels)
