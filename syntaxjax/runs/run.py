"""A run's folder, opened for reading. Nothing here executes code that the folder names."""

import dataclasses
import functools
import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from syntaxjax.config.catalogue import Catalogue, Kind, References
from syntaxjax.config.component import DEFINED
from syntaxjax.config.keys import Config, KeyValues
from syntaxjax.config.shipped import shipped_class
from syntaxjax.config.source_hash import source_hash
from syntaxjax.corpus.datasets.dataset import Dataset, is_dataset
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.runs.record import (
    ComponentRecord,
    EarlierStage,
    Identity,
    RunRecord,
    component_record,
)
from syntaxjax.storage.migrations.runs import RUN_VERSION, upgrade_run
from syntaxjax.storage.paths import location
from syntaxjax.storage.records import read_json, read_versioned, write_json
from syntaxjax.training import checkpoints
from syntaxjax.training.logs import LogLine

log = logging.getLogger(__name__)

RECORD = "run.json"
_NEAR = 0.95  # a loss above this share of the unigram entropy is near it


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    record: RunRecord
    catalogue: Catalogue  # the user's components that the caller named

    @classmethod
    def open(cls, path: Path, components: References = ()) -> "Run":
        record = upgrade_run(read_versioned(path / RECORD, RUN_VERSION), _shipped_record)
        return cls(path, record, Catalogue(components))

    @property
    def config(self) -> Config:
        return Config.of(self.values)

    @functools.cached_property
    def identity(self) -> Identity:
        return Identity.of(self.record)

    @property
    def values(self) -> KeyValues:
        """The config by dotted key. A key that is newer than the run has its default."""
        return self.identity.values

    def component_record(self, component_type: str) -> ComponentRecord:
        return next(c for c in self.record["components"] if c["type"] == component_type)

    @property
    def writes_text(self) -> bool:
        return self.component_record("objective")["writes_text"]

    @functools.cached_property
    def family(self) -> Family:
        return self._component(Family)

    @functools.cached_property
    def objective(self) -> BaseObjective:
        return self._component(BaseObjective)

    def _component(self, base: type[Kind]) -> Kind:
        record = self.component_record(base.component_type)
        name, source = record["name"], record["source"]
        if not source:
            return Catalogue().find(base, name).from_config(self.values)
        if named := self.catalogue.find_of_user(base, name):
            if source_hash(named) != source:
                log.warning("The code of %s has changed since %s was trained.", name, self.path)
            return named.from_config(self.values)
        for cls in reversed(DEFINED):
            if issubclass(cls, base) and cls.name == name and source_hash(cls) == source:
                return cls.from_config(self.values)
        raise UserError(
            f"{self.path} needs the {base.component_type} {name}, from {record['reference']}. A "
            "run's code is never executed unasked: name its file with --components."
        )

    def code_in_use(self) -> list[str]:
        """Hashes of the user's own family and objective, as this process would run them."""
        hashes = []
        for base in (Family, BaseObjective):
            record = self.component_record(base.component_type)
            named = self.catalogue.find_of_user(base, record["name"])
            if record["source"]:
                hashes.append(source_hash(named) if named else record["source"])
        return hashes

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The family supplies the network's class, and any field that is newer than the run."""
        stored = self.record["architecture"]
        shared = {field.name for field in dataclasses.fields(Architecture)} & stored.keys()
        shape = Architecture(**{name: stored[name] for name in shared})
        return self.family.architecture(shape).replace(**stored)

    @property
    def steps(self) -> list[int]:
        """Those whose weights are saved."""
        return checkpoints.saved_steps(self.path / checkpoints.WEIGHTS)

    @property
    def token_counts(self) -> np.ndarray:
        return np.load(io.BytesIO((self.path / "token_counts.npy").read_bytes()))

    def stages_until(self, step: int) -> list[EarlierStage]:
        """The settings under which the first `step` updates were made, in order."""
        ended = [stage for stage in self.record["earlier_stages"] if stage["until_step"] < step]
        stage = [*self.record["earlier_stages"], self.record][len(ended)]
        last = EarlierStage(
            config=stage["config"],
            components=stage["components"],
            versions=stage["versions"],
            until_step=step,
        )
        return [*ended, last]

    @functools.cached_property
    def earlier_settings(self) -> list[tuple[int, KeyValues]]:
        """Each step at which its settings changed, with the settings that held until then."""
        stages = self.record["earlier_stages"]
        settings = [Identity.of(self.record, stage).settings for stage in [*stages, self.record]]
        return [
            (stage["until_step"], before)
            for stage, before, after in zip(stages, settings, settings[1:], strict=False)
            if before != after and stage["until_step"]
        ]

    def dataset(self) -> Dataset:
        path = location(self.config.data.path)
        dataset = Dataset(path) if is_dataset(path) else None
        if not dataset or not self.was_trained_on(dataset):
            raise UserError(
                f"The run's dataset is no longer at {path}. Name the text with --data, or repeat "
                "the run's command with the dataset's new path."
            )
        return dataset

    def was_trained_on(self, dataset: Dataset) -> bool:
        return dataset.manifest["fingerprint"] == self.record["dataset"]["fingerprint"]

    def point_to(self, dataset: Dataset) -> None:
        """Records where its dataset is now, if this is it."""
        if self.was_trained_on(dataset):
            self.amend({"data": self.record["config"]["data"] | {"path": str(dataset.path)}})

    def amend(self, sections: Mapping[str, KeyValues]) -> None:
        """Replaces sections of its recorded config, in which only local keys have changed."""
        if any(self.record["config"].get(name) != keys for name, keys in sections.items()):
            stored = read_json(self.path / RECORD)
            self.record["config"].update(sections)
            vars(self).pop("identity", None)
            write_json(self.path / RECORD, stored | {"config": stored["config"] | dict(sections)})


def _shipped_record(component_type: str, name: str, values: KeyValues) -> ComponentRecord:
    return component_record(shipped_class(component_type, name).from_config(values))


def find_run(name: str, components: References = ()) -> tuple[Run, int | None] | None:
    """The run that `RUN` or `RUN/checkpoints/STEP` names, and the step. None for anything else."""
    path = location(name)
    if (path / RECORD).is_file():
        return Run.open(path, components), None
    in_series = path.parent.name in (checkpoints.WEIGHTS, checkpoints.RESUME)
    if in_series and path.name.isdecimal() and (path.parents[1] / RECORD).is_file():
        return Run.open(path.parents[1], components), int(path.name)
    return None


def plateau_warning(run: Run, records: Sequence[LogLine]) -> str | None:
    """What to say if the last held-out loss in its log is near the unigram entropy, or above it."""
    lines = [record for record in records if "dev_cross_entropy" in record]
    if run.writes_text or not lines:
        return None
    kinds = {"dev_masked_cross_entropy": " of masked rows", "dev_cross_entropy": ""}
    loss, key = max((lines[-1][key], key) for key in kinds if key in lines[-1])
    entropy = run.record["dataset"]["unigram_entropy"]
    if loss < _NEAR * entropy:
        return None
    return (
        f"The held-out loss{kinds[key]} is {loss:.2f}, and token frequencies alone give "
        f"{entropy:.2f}, so the model has learned little else. Train for longer, or try "
        "--config=laptop, a smaller vocabulary or shorter rows."
    )
