"""A run's components, what `run.json` holds, and which of that decides what it learns."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from syntaxjax.config.catalogue import Catalogue, is_shipped, reference_of
from syntaxjax.config.component import Component, Role
from syntaxjax.config.keys import SECTIONS, KeyValues, default_values
from syntaxjax.config.loading import flat_config
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.config.source_hash import source_hash
from syntaxjax.corpus.datasets.manifest import DerivationRecord, PartCounts, SourceRecord
from syntaxjax.corpus.parsing.annotation import ParserRecord
from syntaxjax.losses.base import Loss
from syntaxjax.losses.function import FunctionLoss
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective, TaskFacts
from syntaxjax.objectives.mixture import MIXTURE_KEYS
from syntaxjax.storage.records import plain

#: Keys that name weights. It is the weights that count, and not where they lie.
ORIGIN_KEYS = ("model.pretrained", "train.branch_from")


class ComponentRecord(TypedDict):
    """Enough to compare and report runs without the component's code."""

    type: str  # family, objective or loss
    name: str
    reference: str  # its file or module, and its class
    source: str | None  # a hash of a user's code; None for a shipped component
    roles: dict[str, Role]  # by key
    description: str
    writes_text: NotRequired[bool]  # of an objective
    target_keys: NotRequired[list[str]]  # an objective's keys that decide what is predicted


class DatasetFacts(TypedDict):
    """Copied from the dataset's manifest."""

    fingerprint: str
    train: PartCounts
    unigram_entropy: float
    synthetic: bool
    parser: ParserRecord | None
    tree_schemes: list[str]
    sources: list[SourceRecord]
    derivations: NotRequired[list[DerivationRecord]]


class OtherDataset(DatasetFacts):
    path: str
    sentences_left_out: int  # as copies of the main dataset's held-out text


class MixtureFacts(TypedDict):
    """Of `data.stages` and `data.mixture`. Dataset 0 is the main one, and 1 the first other."""

    others: list[OtherDataset]
    stages: list[tuple[int, int]]  # a dataset, and the step until which it is read
    shares: list[tuple[int, float]]  # a dataset, and its share of the rows after that
    tags: list[str]  # of all the datasets, as the losses number them
    relations: list[str]
    digests: dict[str, str]  # by key, of its numbers and its datasets' contents


class Origin(TypedDict):
    name: str
    weights: str | None  # a hash; None if they were not saved
    lineage: NotRequired[str]  # equal for parents that differ in their seed alone


class Stage(TypedDict):
    """The settings of some of a run's steps. A branch or a longer run begins a new stage."""

    config: dict[str, Any]  # resolved, and nested by section
    components: list[ComponentRecord]
    versions: dict[str, str]


class EarlierStage(Stage):
    until_step: int


class Hardware(TypedDict):
    """Where and how the steps after `from_step` were computed."""

    from_step: int
    device: str
    dtype: str
    attention: str  # `plain`, or the fused kernel


class RunRecord(Stage, TaskFacts):
    format_version: int
    architecture: dict[str, Any]  # the fields of `Architecture`
    dataset: DatasetFacts
    mixture: NotRequired[MixtureFacts]
    trained_length: int  # positions past this were never trained
    loss_shapes: dict[str, Any]  # by loss, those of its parameters
    origins: dict[str, Origin]  # by the key that names them, the weights that it started from
    word_checkpoints: dict[str, int]  # by each of `checkpoint.words`, its step
    device: str  # the last that it trained on
    hardware: NotRequired[list[Hardware]]  # in order; every stored run has it when it is opened
    earlier_stages: list[EarlierStage]


class Code(NamedTuple):
    """That of a user's component."""

    hash: str
    role: Role


@dataclasses.dataclass(frozen=True)
class Identity:
    """What decides what a run learns. Resuming, branching, studies and reports all ask here."""

    values: KeyValues  # of every key
    roles: Mapping[str, Role]  # of the keys that this run uses
    code: Mapping[str, Code]  # by component
    datasets: Mapping[str, str]  # by what each is for, its fingerprint; or by key, a digest
    origins: Mapping[str, Origin]

    @classmethod
    def of(cls, record: RunRecord, stage: Stage | None = None) -> Self:
        """Of a run's last stage, or of an earlier one."""
        stage = stage or record
        datasets = {"dataset": record["dataset"]["fingerprint"]}
        if "denoising_fingerprint" in record:
            datasets["dataset to denoise"] = record["denoising_fingerprint"]
        if "mixture" in record:
            datasets |= record["mixture"]["digests"]
        values = flat_config(stage["config"])
        return cls.of_parts(values, stage["components"], datasets, record["origins"])

    @classmethod
    def of_parts(
        cls,
        values: KeyValues,
        components: list[ComponentRecord],
        datasets: Mapping[str, str],
        origins: Mapping[str, Origin],
    ) -> Self:
        values = {**default_values(), **plain(values)}
        if values["train.accumulate"] == 1:  # the default, 0, learns the same
            values["train.accumulate"] = 0
        roles = {key: role for section in SECTIONS for key, role in section.roles().items()}
        code = {}
        for component in components:
            component_type, name = component["type"], component["name"]
            roles |= {key: Role(role) for key, role in component["roles"].items()}
            if component_type == "objective":
                values["objective"] = name
            if source := component["source"]:
                code[name] = Code(source, Role.BRANCH if component_type == "loss" else Role.FIXED)
            elif name in SHIPPED[component_type]:  # it may have gained keys since
                roles |= shipped_class(component_type, name).roles()
        short = {use: fingerprint[:16] for use, fingerprint in datasets.items()}
        return cls(values, roles, code, short, origins)

    def changes(
        self, new: "Identity", roles: Collection[Role], ignoring: Collection[str] = ()
    ) -> list[str]:
        """In words, how `new` differs in what has one of `roles`, but for the keys `ignoring`."""
        changes = []
        for key, role in {**self.roles, **new.roles}.items():
            if role not in roles or key in ignoring:
                continue
            if key in self.origins and key in new.origins:
                if self.origins[key]["weights"] != new.origins[key]["weights"]:
                    changes.append(f"other weights in {key} ({self.origins[key]['name']})")
            elif key in MIXTURE_KEYS:
                before, now = self.values[key], new.values[key]
                if self.datasets.get(key) != new.datasets.get(key):
                    changed = f"{key}={before} (now {now})"
                    changes.append(f"other text in {key}={now}" if before == now else changed)
            elif self.values.get(key) != new.values.get(key):
                changes.append(f"{key}={self.values.get(key)} (now {new.values.get(key)})")

        for name, code in {**self.code, **new.code}.items():
            if code.role not in roles or self.code.get(name) == new.code.get(name):
                continue
            if name in self.code and name in new.code:
                changes.append(f"other code for {name}")
            else:
                changes.append(f"{name} {'on (now off)' if name in self.code else 'off (now on)'}")

        if Role.FIXED in roles:
            for use in {**self.datasets, **new.datasets}:
                if use not in MIXTURE_KEYS and self.datasets.get(use) != new.datasets.get(use):
                    changes.append(f"another {use}")
        return changes

    @property
    def settings(self) -> KeyValues:
        """Equal for runs that differ in their seed at most. Defaults are left out.

        Stored runs and studies hold digests of this, so its form must not change.
        """
        values = dict(self.values)
        if origin := self.origins.get("model.pretrained"):
            values["model.pretrained"] = origin["lineage"]
        settings = {
            key: values.get(key)
            for key, role in self.roles.items()
            if role != Role.LOCAL
            and key not in ("seed", "train.branch_from")  # a branch's past is in its history
            and values.get(key) != default_values().get(key)
        }
        code = {f"the code of {name}": code.hash for name, code in self.code.items()}
        # The digests of the mixture's keys replace their values, which hold paths.
        return dict(sorted({**settings, **code, **self.datasets}.items()))


@dataclasses.dataclass(frozen=True)
class Components:
    family: Family
    objective: BaseObjective
    losses: list[Loss]  # those that are on at some step

    @classmethod
    def of(cls, values: KeyValues) -> Self:
        """The files in the key `components` are executed."""
        catalogue = Catalogue(values["components"])
        family = catalogue.find(Family, values["model.family"], "model.family")
        named = values["objective"] or family.objective
        objective = catalogue.find(BaseObjective, named, "objective")
        losses = [loss.from_config(values) for loss in catalogue.all(Loss)]
        used = [loss for loss in losses if loss.is_used()]
        return cls(family.from_config(values), objective.from_config(values), used)

    @property
    def used(self) -> list[Component]:
        return [self.family, self.objective, *self.losses]

    def records(self) -> list[ComponentRecord]:
        return [component_record(component) for component in self.used]


def code_hash(component: Component) -> str | None:
    """None for a shipped component, whose results a release keeps."""
    if isinstance(component, FunctionLoss):
        return source_hash(component.function)
    return None if is_shipped(type(component)) else source_hash(type(component))


def component_record(component: Component) -> ComponentRecord:
    record = ComponentRecord(
        type=component.component_type,
        name=component.name,
        reference=reference_of(type(component)),
        source=code_hash(component),
        roles=component.roles(),
        description=component.describe(),
    )
    if isinstance(component, BaseObjective):
        fields = component.fields()
        record["writes_text"] = component.writes_text
        record["target_keys"] = [fields[n].key for n in fields if n not in component.training_only]
    return record


def without_paths(values: Mapping[str, object]) -> dict[str, object]:
    """The keys that all hosts must share. Each may keep the same files in another place."""
    paths = ("data.path", *MIXTURE_KEYS, "components")
    return {key: value for key, value in values.items() if key not in paths}
