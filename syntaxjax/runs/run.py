"""A run's folder, opened for reading. Nothing here executes code that the folder names."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from syntaxjax.config.catalogue import Catalogue, Kind, References
from syntaxjax.config.component import DEFINED
from syntaxjax.config.keys import Config, KeyValues
from syntaxjax.config.shipped import shipped_class
from syntaxjax.config.source_hash import is_same_code, source_hash
from syntaxjax.corpus.datasets.dataset import Dataset, is_dataset, read_counts
from syntaxjax.corpus.datasets.manifest import DerivationRecord
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.tokenizers.tokenizer import (
    Tokenizer,
    load_tokenizer,
    replaced_tokenizer,
    stored_tokenizer,
)
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.runs.record import (
    ComponentRecord,
    EarlierStage,
    Identity,
    OtherDataset,
    RunRecord,
    component_record,
)
from syntaxjax.storage.migrations.runs import RUN_VERSION, upgrade_run
from syntaxjax.storage.paths import is_remote, location
from syntaxjax.storage.records import read_json, read_records, read_versioned, write_json
from syntaxjax.training import checkpoints
from syntaxjax.training.logs import METRICS, LogLine

RECORD = "run.json"
_NEAR = 0.95  # a loss above this share of the unigram loss is near it
_WORSE = 0.01  # a smaller rise, in nats, does not show in a message
_PRETRAINED_RATE = 1e-4  # going on from a pretrained model seldom bears more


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

    @property
    def derivations(self) -> list[DerivationRecord]:
        """How its dataset was made from another, if it was."""
        return self.record["dataset"].get("derivations", [])

    @property
    def reordering(self) -> Reordering | None:
        return Reordering.of(self.derivations)

    @functools.cached_property
    def family(self) -> Family:
        return self.component(Family, self.component_record("family"))

    @functools.cached_property
    def objective(self) -> BaseObjective:
        return self.component(BaseObjective, self.component_record("objective"))

    def component(self, base: type[Kind], record: ComponentRecord) -> Kind:
        """One of those in its record, with the run's keys and the code that it trained with."""
        name, source = record["name"], record["source"]
        if not source:
            return Catalogue().find(base, name).from_config(self.values)
        if named := self.catalogue.find_of_user(base, name):
            if not self.has_code(source, current := source_hash(named)):
                raise UserError(
                    f"The code of the {base.component_type} {name} has changed since {self.path} "
                    "was trained. Put the earlier code back, and give the new code another name. "
                    f'If it computes just what it did, replace "{source}" with "{current}" in the '
                    f"run's {RECORD}."
                )
            return named.from_config(self.values)
        for cls in reversed(DEFINED):
            if not issubclass(cls, base) or cls.name != name:
                continue
            if self.has_code(source, source_hash(cls)):
                return cls.from_config(self.values)
        raise UserError(
            f"{self.path} needs the {base.component_type} {name}, from {record['reference']}. A "
            "run's code is never executed unasked: name its file among the `components`, as "
            "with `eval --components`. The code must be as it was in training."
        )

    def has_code(self, recorded: str, current: str) -> bool:
        """Whether a hash in its record stands for the code whose hash is `current`."""
        if self.record["versions"].get("syntaxjax", "").startswith("0.1."):
            return is_same_code(recorded, current)
        return recorded == current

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

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """As it was in training. One that was replaced since is refused."""
        if recorded := self.record.get("tokenizer"):
            tokenizer = stored_tokenizer(self.path, recorded["fingerprint"])
            is_own = tokenizer.record["special_tokens"] == recorded["special_tokens"]
        else:
            tokenizer = load_tokenizer(self.path)
            is_own = self._could_have_trained_with(tokenizer)
        if not is_own:
            raise replaced_tokenizer(self.path)
        if not self.objective.ends_text:
            return tokenizer.for_causal()
        if recorded:
            return tokenizer.with_frame(*recorded["frame"])
        return tokenizer.with_start_and_end() if self.objective.starts_text else tokenizer

    def _could_have_trained_with(self, tokenizer: Tokenizer) -> bool:
        """An older run records no tokenizer, but has its size, and its dataset may still exist."""
        spare_rows = self.record["architecture"]["vocab_size"] - tokenizer.size
        if spare_rows < 0 or (spare_rows and not self.values["model.pretrained"]):
            return False
        if not is_remote(self.values["data.path"]):  # opening that would download it
            with contextlib.suppress(UserError, OSError):
                return tokenizer.encodes_like(self.objective.tokenizer(self.dataset().tokenizer))
        return tokenizer.size >= len(self.token_counts)

    @property
    def unigram_loss(self) -> float | None:
        """What token frequencies alone give on the targets of its last held-out loss.

        None for a model that writes text, which can copy most of its targets.
        """
        lines = _held_out_lines(read_records(self.path / METRICS))
        return None if self.writes_text else _unigram_loss(self, lines[-1] if lines else {})

    @property
    def steps(self) -> list[int]:
        """Those whose weights are saved."""
        return checkpoints.saved_steps(self.path / checkpoints.WEIGHTS)

    @property
    def token_counts(self) -> np.ndarray:
        return read_counts(self.path / "token_counts.npy")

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

    @property
    def other_datasets(self) -> list[OtherDataset]:
        """Those that it read besides that of `data.path`."""
        return self.record["mixture"]["others"] if "mixture" in self.record else []

    def dataset(self) -> Dataset:
        path = location(self.config.data.path)
        dataset = Dataset(path) if is_dataset(path) else None
        if not dataset or not self.was_trained_on(dataset):
            raise UserError(
                f"The run's dataset is no longer at {path}. Repeat the run's command with the "
                "dataset's new path."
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


def _held_out_lines(records: Sequence[LogLine]) -> list[LogLine]:
    return [line for line in records if line.get("dev_cross_entropy") is not None]


def _unigram_loss(run: Run, line: LogLine, kind: str = "") -> float:
    """An older log lacks it, and the training text's entropy is then the nearest figure."""
    return line.get(f"dev_{kind}unigram_loss", run.record["dataset"]["unigram_entropy"])


def worsening_warning(run: Run, records: Sequence[LogLine]) -> str | None:
    """What to say if the last held-out loss in its log is above the first."""
    losses = [line["dev_cross_entropy"] for line in _held_out_lines(records)]
    if not losses or losses[-1] < losses[0] + _WORSE:
        return None
    return (
        f"The run ends worse than it began: its held-out loss rose from {losses[0]:.2f} to "
        f"{losses[-1]:.2f}. {_cause_of_rise(run, records, losses[0])}"
    )


def plateau_warning(run: Run, records: Sequence[LogLine]) -> str | None:
    """What to say if the last held-out loss in its log is near the unigram loss, or above it.

    A run that ends worse than it began gets `worsening_warning` instead.
    """
    lines = _held_out_lines(records)
    if run.writes_text or not lines or worsening_warning(run, records):
        return None
    for kind, rows in (("", ""), ("masked_", " of masked rows")):
        key, floor = f"dev_{kind}cross_entropy", _unigram_loss(run, lines[-1], kind)
        if (loss := lines[-1].get(key, 0)) < _NEAR * floor:
            continue
        facts = f"The held-out loss{rows} is {loss:.2f}, and token frequencies alone give"
        if (best := min(line.get(key, loss) for line in lines)) < _NEAR * min(floor, loss):
            return f"{facts} {floor:.2f}. It was {best:.2f}. {_cause_of_rise(run, records, best)}"
        return (
            f"{facts} {floor:.2f}, so the model has learned little else. Train for longer, or try "
            "the config `laptop`, a smaller vocabulary or shorter rows."
        )
    return None


def _cause_of_rise(run: Run, records: Sequence[LogLine], earlier_loss: float) -> str:
    """The likely one, with its fix."""
    last = next((line for line in reversed(records) if line.get("cross_entropy") is not None), {})
    if last.get("epochs", 0) > 1 and last["cross_entropy"] < earlier_loss:
        return (
            f"The training loss is {last['cross_entropy']:.2f} after {last['epochs']:.1f} epochs, "
            "so the model has probably overfitted. Use fewer steps, or more text."
        )
    rate = run.values["optimizer.learning_rate"]
    cause = f"The learning rate, {rate:g}, is probably too high"
    if run.values["model.pretrained"] and rate > _PRETRAINED_RATE:
        return f"{cause} for a pretrained model. Lower it, or use the config `continued`."
    if losses := [c["name"] for c in run.record["components"] if c["type"] == "loss"]:
        return f"{cause}, or {' or '.join(losses)} is too strong. Lower one of them."
    return f"{cause}. Lower optimizer.learning_rate."
