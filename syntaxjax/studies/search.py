"""A search inside a study: trying each arm's candidates on tuning items, and choosing the best.

The candidates are the arms of a study of their own, in the folder `search`. So they resume, stack
and go to workers as any runs do.
"""

import dataclasses
import logging
import math
import os
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.keys import KeyValues, ProbeKeys, declared_fields
from syntaxjax.config.loading import flat_config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request, files_by_probe
from syntaxjax.objectives.mixture import parse_stages
from syntaxjax.runs.record import Components
from syntaxjax.runs.validation import validate
from syntaxjax.storage.records import digest_of, plain
from syntaxjax.storage.study_folder import (
    Candidate,
    MeasureRecord,
    SearchRecord,
    Study,
    read_study,
    write_search,
    write_study,
)
from syntaxjax.studies.design import ARGUMENTS, SEARCH_FOLDER, Design
from syntaxjax.studies.grids import Search, keys_at_edge
from syntaxjax.studies.job import Failure, Job, Scoring, trained_arms
from syntaxjax.studies.planning import jobs_of, trials_of, twins
from syntaxjax.studies.tuning_items import reads_held_out_text, tuning_items

log = logging.getLogger(__name__)

#: In a shorter run, these shrink as the keys that name steps do.
_DURATIONS = ("train.steps", "train.words", "train.epochs", "data.short_epochs")
_INTERVALS = ("eval.every", "probes.every", "checkpoint.every")


class StudySearch:
    """The search of some of a study's arms. Making one checks it, and writes nothing.

    An arm's choice is settled once one of its reported runs has trained. Until then, each command
    chooses again, from the runs that are stored.

    Args:
        design: One that has a `search`.
        arms: Those that are to be reported. A control needs its arm's search, and an arm that
            inherits needs the baseline's.
        request: What the reported runs are measured on.
        catalogue: The probes that there are.
        folder: The study's.
    """

    def __init__(
        self,
        design: Design,
        arms: Sequence[str],
        request: Request,
        catalogue: Catalogue,
        folder: Path,
    ) -> None:
        assert design.search
        self._design, self._search, self._folder = design, design.search, folder
        self._measure = _measure_of(design, design.search, request, catalogue)
        self._needed = self._searches_for(arms)
        self._data_keys: dict[str, KeyValues] = {}  # by arm
        if reads_held_out_text(self._measure, catalogue):
            self._data_keys = {arm: _test_part(design, arm) for arm in self._needed}

        earlier = read_study(folder)
        self._require_own_seeds(earlier)
        trained = self._searches_for(trained_arms(earlier))
        self._records = {arm: self._settled(arm, earlier) for arm in trained}
        self._open = [arm for arm in self._needed if arm not in self._records]
        self._jobs: dict[str, list[Job]] = {}  # by arm
        #: The study's request, without the tuning pairs.
        self.request = request
        if self._open:
            own_folder = folder / SEARCH_FOLDER
            self._items = tuning_items(design.search, self._measure, request, catalogue, own_folder)
            self._require_same_items()
            self._jobs = self._planned_jobs()
            self.request = self._items.withheld_from(request, catalogue)

    def _searches_for(self, arms: Collection[str]) -> list[str]:
        """The arms whose winners these take."""
        baseline = [self._search.baseline] if self._search.inherit and arms else []
        return list(dict.fromkeys([*baseline, *map(self._design.true_arm, arms)]))

    # Checks

    def require_separate_arms(self) -> None:
        """For shards, of which none may wait for another."""
        baseline = self._search.baseline
        if self._search.inherit and baseline in self._open and self._needed != [baseline]:
            raise UserError(
                f"The other arms inherit what the search chooses for {baseline}. Run the command "
                f"with --arms {baseline} first, and then the shards in that folder or its copies."
            )

    def _require_own_seeds(self, earlier: Study) -> None:
        tried = read_study(self._folder / SEARCH_FOLDER).trials
        searched = {*self._search.seeds, *(trial.seed for trial in tried)}
        reported = {*self._design.seeds, *(trial.seed for trial in earlier.trials)}
        if both := sorted(searched & reported):
            raise UserError(
                f"The seed {both[0]} is both searched with and reported, which would flatter the "
                "winner. Name other --seeds, or give the search other seeds."
            )

    def _settled(self, arm: str, earlier: Study) -> SearchRecord:
        """The record of an arm that has trained. The design must still search as it did then."""
        arm = arm if arm in earlier.searches else arm.removesuffix("_control")
        if not (record := earlier.searches.get(arm)):
            raise UserError(
                f"The arm {arm} in {self._folder} was trained without a search, so this design "
                "needs a new --out. `syntaxjax report` still reports on the folder as it is."
            )
        tried = [candidate["keys"] for candidate in record["candidates"]]
        candidates = self._search.candidates(arm if arm in self._search.arms else self._needed[0])
        terms = {
            "measure": (what_it_measures(record["measure"]), what_it_measures(self._record)),
            "seeds": (record["seeds"], list(self._search.seeds)),
            "length": (record["length"], self._search.length),
            "inherit": (record.get("inherited", []), sorted(self._search.inherited_keys(arm))),
            "budget": (len(tried), len(candidates)),
            "values": (tried, plain(candidates) if arm in self._search.arms else tried),
        }
        for name, (before, now) in terms.items():
            if before != now:
                raise UserError(
                    f"The arm {arm} was trained after a search whose {name} the design has changed "
                    f"(it had {before}). Restore the search's {name}, or use a new --out."
                )
        return record

    def _require_same_items(self) -> None:
        for arm, record in self._records.items():
            if record["items_hash"] != self._items.hash:
                raise UserError(
                    f"{self._open[0]} would be tuned on other items than {arm} was. Name the data "
                    "and the --limit that its search had, or use a new --out."
                )

    @property
    def _record(self) -> MeasureRecord:
        return self._measure.as_record()

    # The candidates' runs

    def _planned_jobs(self) -> dict[str, list[Job]]:
        design, folder = self._design, self._folder / SEARCH_FOLDER
        by_arm = {arm: self._candidates_as_arms(arm) for arm in self._open}
        candidates = Design(
            arms={name: keys for arms in by_arm.values() for name, keys in arms.items()},
            config=design.config,
            overrides={key: value for key, value in design.overrides.items() if key != ARGUMENTS},
            components=design.components,
            seeds=self._search.seeds,
            primary=self._measure,
        )
        trials = trials_of(candidates, list(candidates.arms), folder, read_study(folder).trials)
        jobs = []
        for job in jobs_of(candidates, trials, self._items.request):
            digest = digest_of([what_it_measures(self._record), self._items.hash, job.arguments])
            jobs.append(dataclasses.replace(job, scoring=Scoring(self._measure, digest)))
        of_arms = {arm: [job for job in jobs if job.trial.arm in by_arm[arm]] for arm in by_arm}
        for arm, of_arm in of_arms.items():
            if alike := twins(of_arm):
                keys = dict(zip(by_arm[arm], self._search.candidates(arm), strict=True))
                first, second = (_in_words(keys[name]) for name in alike[0])
                raise UserError(
                    f"The search of {arm} would train the same model with {first} as with "
                    f"{second}. Search a key that changes what the arm learns."
                )
        return of_arms

    def _candidates_as_arms(self, arm: str) -> dict[str, KeyValues]:
        design, arms = self._design, dict[str, KeyValues]()
        arguments = {x: y for x, y in design.arguments_of(arm).items() if x == self._measure.probe}
        for keys in self._search.candidates(arm):
            if (name := _name_of(arm, keys)) in arms:
                raise UserError(f"The search of {arm} has {_in_words(keys)} twice. Drop one.")
            candidate = design.with_keys({arm: keys})
            config = candidate.config_of(arm, 0)
            stages = candidate.keys_of(arm).get("data.stages", config.data.stages)  # with {seed}
            arms[name] = {
                **design.arms[arm],
                **keys,
                **_shortened(config, self._search.length),
                **_shortened_stages(stages, self._search.length),
                **_only_the_curve_of(self._measure, config),
                ARGUMENTS: arguments,
            }
        return arms

    def jobs(self, arms: Collection[str]) -> list[Job]:
        """Those that these arms still need."""
        return [job for arm in self._open_among(arms) for job in self._jobs[arm]]

    def _open_among(self, arms: Collection[str]) -> list[str]:
        return [arm for arm in self._open if arm in self._searches_for(arms)]

    def save(self) -> None:
        """What its jobs need in their folder."""
        if not self._open:
            return
        folder = self._folder / SEARCH_FOLDER
        self._items.save(folder)
        planned = [job.trial for job in self.jobs(self._open)]
        trials = dict.fromkeys([*planned, *read_study(folder).trials])
        request = self._items.request.as_record()
        write_study(
            folder, Study("Which values score best on the tuning items?", [*trials], request)
        )

    # Choosing

    def choose(self, arms: Collection[str], failed: Sequence[Failure]) -> list[Failure]:
        """Stores the winner of each of these arms whose runs have all ended.

        Returns the failures that stand in an arm's way. A run that diverged has only lost.
        """
        lost = {str(job.trial) for job in self.jobs(arms) if job.trial.outcome().get("diverged")}
        failures = [failure for failure in failed if failure["run"] not in lost]
        for arm in self._open_among(arms):
            candidates = [self._outcome(arm, keys) for keys in self._search.candidates(arm)]
            if not all(candidates):
                continue
            try:
                self._records[arm] = self._choice(arm, list(filter(None, candidates)))
            except UserError as error:
                log.error("%s", error)
                failures.append({"run": f"{arm}, search", "error": str(error)})
            else:
                write_search(self._folder, arm, self._records[arm])
        return failures

    def _outcome(self, arm: str, keys: KeyValues) -> Candidate | None:
        """None if one of its runs has yet to end."""
        scores = []
        for job in (job for job in self._jobs[arm] if job.trial.arm == _name_of(arm, keys)):
            note = job.trial.outcome()
            assert job.scoring
            if not note.get("diverged") and note.get("scored_on") != job.scoring.digest:
                return None
            scores.append(note.get("score"))
        defined = [score for score in scores if score is not None]
        mean = statistics.fmean(defined) if defined == scores else None
        return Candidate(keys=plain(keys), scores=scores, mean=mean)

    def _choice(self, arm: str, candidates: list[Candidate]) -> SearchRecord:
        means = {n: x["mean"] for n, x in enumerate(candidates) if x["mean"] is not None}
        if not means:
            raise UserError(
                f"Every candidate of {arm} diverged, or has no value of {self._measure.name}, so "
                "the arm is not trained. Search other values."
            )
        best = (min if self._measure.better == "lower" else max)(means.values())
        chosen, *ties = (n for n, mean in means.items() if math.isclose(mean, best))
        winner = candidates[chosen]["keys"]
        at_edge = keys_at_edge(self._search.arms[arm], winner)
        scores = ", ".join("none" if x["mean"] is None else f"{x['mean']:.4g}" for x in candidates)
        remarks = ", as the first of equals" if ties else ""
        remarks += ", at the edge of its range" if at_edge else ""
        log.info("%s takes %s%s. The scores were %s.", arm, _in_words(winner), remarks, scores)
        return SearchRecord(
            measure=self._record,
            seeds=list(self._search.seeds),
            length=self._search.length,
            items=self._items.description,
            items_hash=self._items.hash,
            candidates=candidates,
            chosen=chosen,
            ties=ties,
            at_edge=at_edge,
            inherited=sorted(self._search.inherited_keys(arm)),
        )

    def has_chosen(self, arm: str) -> bool:
        return self._records.keys() >= set(self._searches_for([arm]))

    def design(self) -> Design:
        """That of the reported runs. Until an arm has a winner, its first candidate stands in."""
        keys: dict[str, dict[str, Any]] = {arm: {} for arm in self._needed}
        for arm in self._needed:
            for searched in self._searches_for([arm]):
                chosen = self._records[searched]["chosen"] if searched in self._records else 0
                keys[arm] |= self._search.candidates(searched)[chosen]
            keys[arm] |= self._data_keys.get(arm, {})
        for control, arm in self._design.controls.items():
            if arm in self._data_keys and self._design.derivation_of(control):  # its own dataset
                path = self._design.config_of(control, 0).data.path
                keys[control] = {**keys[arm], "data.path": f"{path}/test"}
        return self._design.with_keys(keys)


def what_it_measures(record: MeasureRecord | None) -> dict[str, Any]:
    """The fields of a measure that decide its figures and its verdicts."""
    return {key: x for key, x in (record or {}).items() if key not in ("label", "difference")}


def _measure_of(design: Design, search: Search, request: Request, catalogue: Catalogue) -> Measure:
    if not (given := search.measure or design.primary):
        raise UserError('A search needs a measure. Declare one in the design: "primary": "pairs".')
    files = {**request.files, **files_by_probe(search.files, catalogue)}
    with_files = dataclasses.replace(request, files=files) if search.files else request
    measure = Measure.of(given).checked(catalogue, with_files, design.finetune)
    if not measure.better:
        raise UserError(
            f"A search cannot tell whether more {measure.name} is better. Write the measure as "
            f'{{"name": "{measure.name}", "better": "higher"}}, or "lower".'
        )
    return dataclasses.replace(measure, threshold=None, label="")  # a share of seeds would tie


def _test_part(design: Design, arm: str) -> KeyValues:
    """The key with which the arm's reported runs take the test part for their held-out text."""
    assert design.search
    first = design.with_keys({arm: design.search.candidates(arm)[0]})
    config = validate(first.config_of(arm, design.seeds[0]))
    if "data.path" in design.search.arms[arm] or Components.of(config.values).objective.writes_text:
        raise UserError(
            f"The search of {arm} has no tuning items, because it has no one held-out text to set "
            "aside. Give the search a measure of pairs or of files."
        )
    if not Dataset(config.data.path).test.counts["tokens"]:
        raise UserError(
            f"The search has no tuning items: it would tune on the held-out text of "
            f"{config.data.path}, and leave none to report. Prepare the dataset with --test."
        )
    path = design.keys_of(arm).get("data.path", config.data.path)  # it may hold {seed}
    return {"data.path": f"{os.fspath(path).rstrip('/')}/test"}


def _shortened(config: ConfigDict, length: float) -> KeyValues:
    """The keys of a run that has the same schedule in a share of the steps."""

    def scaled(value: Any) -> Any:
        if isinstance(value, tuple):  # steps, or pairs of a step and a value
            pairs = [item for item in value if isinstance(item, tuple | list)]
            return [(scaled(step), x) for step, x in pairs] if pairs else list(map(scaled, value))
        if isinstance(value, float):
            return value * length
        return max(1, round(value * length)) if value else 0

    if config.train.branch_from:
        raise UserError("A search's seeds have no runs to branch from. Drop train.branch_from.")
    values, fields = flat_config(config), declared_fields(Catalogue(config.components))
    names = [*_DURATIONS, *_INTERVALS, *(key for key, field in fields.items() if field.is_step)]
    unused = {"train.profile": (), "checkpoint.keep_state": (), "checkpoint.words": ()}
    return {key: scaled(values[key]) for key in names if values[key]} | unused


def _shortened_stages(stages: str | None, length: float) -> KeyValues:
    entries = [f"{path}={max(1, round(x * length))}" for path, x in parse_stages(str(stages or ""))]
    return {"data.stages": ",".join(entries)} if entries else {}


def _only_the_curve_of(measure: Measure, config: ConfigDict) -> KeyValues:
    """Keys that leave a search's run no curve but one that it is scored by, on its own items."""
    defaults: Mapping[str, Any] = {x.key: x.default for x in ProbeKeys.fields().values()}
    if measure.last == 1 or not measure.probe:
        return defaults
    keys = {key: "" for key, default in defaults.items() if default == "" and key != "probes.names"}
    return keys | ({"probes.names": measure.probe} if config.probes.names else {})


def _name_of(arm: str, keys: KeyValues) -> str:
    """A candidate's folder, such as `treereg+0.1`."""
    values = "+".join(map(str, keys.values()))
    return f"{arm}+{values if re.fullmatch(r'[a-z0-9_.+-]{1,40}', values) else digest_of(keys)}"


def _in_words(keys: KeyValues) -> str:
    return ", ".join(f"{key}={value}" for key, value in keys.items())
