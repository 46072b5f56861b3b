"""A run's folder, opened for reading. Nothing here executes code that the folder names."""

import dataclasses
import functools
import io
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.config.catalogue import Catalogue, Kind, References
from syntaxjax.config.component import DEFINED
from syntaxjax.config.source_hash import source_hash
from syntaxjax.corpus.datasets.dataset import Dataset, is_dataset
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.runs.identity import Identity
from syntaxjax.runs.version_1 import from_version_1
from syntaxjax.storage.paths import location
from syntaxjax.storage.records import read_json, read_versioned, write_json
from syntaxjax.training import checkpoints

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD = "run.json"
#: What a record says of the settings that were in force for some of the steps.
_STAGE_KEYS = ("config", "components", "extra_loss", "versions")


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    record: dict[str, Any]
    catalogue: Catalogue  # the user's components that the caller named

    @classmethod
    def open(cls, path: Path, components: References = ()) -> "Run":
        record = read_versioned(path / RECORD, FORMAT_VERSION)
        if record["format_version"] == 1:
            record = from_version_1(record)
        return cls(path, record, Catalogue(components))

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @functools.cached_property
    def identity(self) -> Identity:
        return Identity.of(self.record)

    @property
    def values(self) -> dict[str, Any]:
        """The config by dotted key. A key that is newer than the run has its default."""
        return self.identity.values

    def component_record(self, sort: str) -> dict[str, Any]:
        return next(each for each in self.record["components"] if each["sort"] == sort)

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
        if named := [each for each in self.catalogue.own(base) if each.name == name]:
            if source_hash(named[0]) != source:
                log.warning("The code of %s has changed since %s was trained.", name, self.path)
            return named[0].from_config(self.values)
        for each in reversed(DEFINED):
            if issubclass(each, base) and each.name == name and source_hash(each) == source:
                return each.from_config(self.values)
        raise UserError(
            f"{self.path} needs the {base.component_type} {name}, from {record['reference']}. A "
            "run's code is never executed unasked: name its file with --components."
        )

    def code_in_use(self) -> list[str]:
        """Hashes of the user's own family and objective, as this process would run them."""
        hashes = []
        for base in (Family, BaseObjective):
            record = self.component_record(base.component_type)
            named = [each for each in self.catalogue.own(base) if each.name == record["name"]]
            if record["source"]:
                hashes.append(source_hash(named[0]) if named else record["source"])
        return hashes

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The family supplies the network's class, and any field that is newer than the run."""
        stored = self.record["architecture"]
        shared = {each.name for each in dataclasses.fields(Architecture)} & stored.keys()
        shape = Architecture(**{name: stored[name] for name in shared})
        return self.family.architecture(shape).replace(**stored)

    @property
    def steps(self) -> list[int]:
        """Those whose weights are saved."""
        return checkpoints.saved_steps(self.path / checkpoints.WEIGHTS)

    @property
    def token_counts(self) -> np.ndarray:
        return np.load(io.BytesIO((self.path / "token_counts.npy").read_bytes()))

    def stages_until(self, step: int) -> list[dict[str, Any]]:
        """The settings under which the first `step` updates were made, in order."""
        current = {key: self.record[key] for key in _STAGE_KEYS}
        stages = [*self.record["earlier_stages"], current | {"until_step": step}]
        ended = [stage for stage in stages if stage["until_step"] < step]
        return [*ended, stages[len(ended)] | {"until_step": step}]

    @functools.cached_property
    def history(self) -> list[tuple[int, dict[str, Any]]]:
        """Each step at which its settings changed, with the settings that held until then."""
        stages: list[dict[str, Any]] = [*self.record["earlier_stages"], {}]
        settings = [Identity.of(self.record | stage).settings for stage in stages]
        return [
            (stage["until_step"], before)
            for stage, before, after in zip(stages, settings, settings[1:], strict=False)
            if before != after and stage["until_step"]
        ]

    def dataset(self) -> Dataset:
        path = location(self.config["data"]["path"])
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
            self.amend({"data": self.config["data"] | {"path": str(dataset.path)}})

    def amend(self, sections: Mapping[str, Any]) -> None:
        """Replaces sections of its recorded config, in which only local keys have changed."""
        if any(self.config.get(name) != keys for name, keys in sections.items()):
            stored = read_json(self.path / RECORD)
            self.config.update(sections)
            write_json(self.path / RECORD, stored | {"config": stored["config"] | dict(sections)})


def find_run(name: str, components: References = ()) -> tuple[Run, int | None] | None:
    """The run that `RUN` or `RUN/checkpoints/STEP` names, and the step. None for anything else."""
    path = location(name)
    if (path / RECORD).is_file():
        return Run.open(path, components), None
    in_series = path.parent.name in (checkpoints.WEIGHTS, checkpoints.RESUME)
    if in_series and path.name.isdecimal() and (path.parents[1] / RECORD).is_file():
        return Run.open(path.parents[1], components), int(path.name)
    return None
