"""After any sequence of commands, every figure equals a fresh run's or the command refused, and
no finished result is lost."""

import collections
import contextlib
import csv
import functools
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import SMALL, config_for, write

import syntaxjax
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.probes import results
from syntaxjax.storage.records import read_json, read_records
from syntaxjax.training.checkpoints import Saver

ARMS = {"plain": {}, "fast": {"optimizer.learning_rate": 0.05}, "other_text": {}}
CURVES = {"probes.names": "pairs", "probes.every": 1, "probes.pairs_limit": 1}
ACCURACY = "Minimal-pair accuracy (%)"
TINY = SMALL | {"model.layers": 1, "checkpoint.every": 1, "eval.tokens": 1}
LIMITS, SHORT, LONG = (1, 2), "Birds fly.", "The old woman near the river reads."
# Short sentences win, so the accuracy tells which pairs were scored, and how many.
PAIRS = (
    f"good,bad\n{SHORT},{LONG}\n{LONG},{SHORT}\n",
    f"good,bad\n{LONG},{SHORT}\n" + f"{LONG},Dogs.\n",
)
ROWS = [("Birds fly.", 0.0), ("Dogs sing.", 1.0), ("The old woman reads.", 3.0)]
DEV = [("Birds sing.", 0.0), ("Dogs fly.", 1.0), ("The woman reads.", 3.0)]
TUNING = {"dev": DEV, "regression": True, "learning_rate": 0.01}

some_seeds = st.sampled_from([(0,), (1,), (0, 1)])
interruptions = st.sampled_from([None, None, "checkpoint", "result"])


@contextlib.contextmanager
def interrupted(at):
    """Ends the command when it is about to store its second checkpoint or result."""
    owner, name = (Saver, "save_weights") if at == "checkpoint" else (ResultStore, "add")
    store, calls = getattr(owner, name), itertools.count()

    def stores_once(*arguments):
        if at and next(calls):
            raise KeyboardInterrupt
        return store(*arguments)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(owner, name, stores_once)
        yield


@contextlib.contextmanager
def seeds_of_untrained_models():
    """Gathers the seed of each untrained control that is measured."""
    seeds, untrained_model = [], results.untrained_model

    def noted(model):
        seeds.append(model.run.values["seed"])
        return untrained_model(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "untrained_model", noted)
        yield seeds


class Fresh:
    """Each figure from a run of its own, by functions that store nothing."""

    def __init__(self, dataset, other_dataset, folder):
        self.dataset, self.other_dataset, self.folder = dataset, other_dataset, folder
        for name in ("run", "short_run", "figures", "curve", "tuned"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def run(self, arm, seed, steps):
        dataset = self.other_dataset if arm == "other_text" else self.dataset
        config = config_for(dataset, TINY | ARMS[arm] | {"seed": seed, "train.steps": steps})
        return syntaxjax.train(config, self.folder / f"{arm}_{seed}_{steps}")

    def short_run(self):
        config = config_for(self.dataset, TINY | {"data.sequence_length": 12, "train.steps": 1})
        return syntaxjax.train(config, self.folder / "short").name

    def curve(self, arm, seed, steps, pairs):
        run, file = self.run(arm, seed, steps).name, write(self.folder / "pairs.csv", PAIRS[pairs])
        checkpoints = [f"{run}/checkpoints/{step}" for step in range(steps + 1)]
        return [100 * syntaxjax.minimal_pairs(at, file, limit=1)["accuracy"] for at in checkpoints]

    def figures(self, arm, seed, steps, limit, pairs):
        model, file = self.run(arm, seed, steps), write(self.folder / "pairs.csv", PAIRS[pairs])
        return {
            ACCURACY: syntaxjax.minimal_pairs(model, file, limit=limit)["accuracy"],
            "Anisotropy (x 100)": syntaxjax.anisotropy(model, limit=10 * limit)["anisotropy"],
        }

    def tuned(self, arm, seed, steps, tuning_seed, epochs):
        out = self.folder / f"tuned_{arm}_{seed}_{steps}_{tuning_seed}_{epochs}"
        options = TUNING | {"seeds": [tuning_seed], "epochs": epochs}
        return syntaxjax.finetune(self.run(arm, seed, steps), ROWS, out, **options)["score"]


class Commands(RuleBasedStateMachine):
    def __init__(self, fresh, folder):
        super().__init__()
        self.fresh, self.folder, self.out = fresh, folder, folder / "study"
        self.dataset = shutil.copytree(fresh.dataset, folder / "dataset")
        self.pairs, self.pairs_file = 0, write(folder / "pairs.csv", PAIRS[0])
        self.kept, self.limits_of_curves = set(), {CURVES["probes.pairs_limit"]}

    def finished(self):
        """Each finished run's folder, by its arm, seed and steps."""
        notes = [
            n for n in sorted(self.out.glob("*/*.json")) if read_json(n).get("status") == "finished"
        ]
        configs = {note: read_json(note.with_suffix("") / "run.json")["config"] for note in notes}
        return {
            (note.parent.name, config["seed"], config["train"]["steps"]): note.with_suffix("")
            for note, config in configs.items()
        }

    def matches(self, summary, runs, limit, pairs):
        def is_fresh(row):
            own = [self.fresh.figures(*run, limit, pairs) for run in runs if run[0] == row["arm"]]
            return row["measure"] not in own[0] or (row["seeds"], row["mean"]) == (
                len(own),
                pytest.approx(100 * np.mean([each[row["measure"]] for each in own])),
            )

        return all(map(is_fresh, summary))

    def check_curves(self, report, runs):
        """Each run has one curve of the pairs as they are now, whatever they were in training."""
        with (report / "tables" / "curves.csv").open() as file:
            points = [row for row in csv.DictReader(file) if row["measure"] == ACCURACY]
        for arm, seed, steps in runs:
            curves = collections.defaultdict(list)
            for point in points:
                if (point["arm"], int(point["seed"])) == (arm, seed):
                    curves[point["series"]].append(float(point["value"]))
            assert self.fresh.curve(arm, seed, steps, self.pairs) in curves.values()
            assert len(curves) <= len(self.limits_of_curves)

    def seeds_with_a_control(self, limit):
        return {
            seed
            for (_, seed, _), path in self.finished().items()
            for line in read_records(path / "probes" / "results.jsonl")
            if line["probe"] == "anisotropy" and line["inputs"]["settings"]["limit"] == 10 * limit
        }

    @initialize()
    def start(self):
        self.study(("plain",), (0,), steps=2, limit=1, names_pairs=True, at=None)

    @rule(
        arms=st.sampled_from([("plain",), ("fast",), ("plain", "fast"), ("plain", "other_text")]),
        seeds=some_seeds,
        steps=st.sampled_from([2, 2, 3]),
        limit=st.sampled_from(LIMITS),
        names_pairs=st.booleans(),
        at=interruptions,
    )
    def study(self, arms, seeds, steps, limit, names_pairs, at):
        design = {
            "arms": ARMS | {"other_text": {"data.path": self.fresh.other_dataset}},
            "overrides": TINY | CURVES | {"data.path": self.dataset, "train.steps": steps},
        }
        result, had_control = None, self.seeds_with_a_control(limit)
        with interrupted(at), seeds_of_untrained_models() as controls:
            pairs = self.pairs_file if names_pairs else None
            result = syntaxjax.study(
                design, self.out, arms=arms, seeds=seeds, limit=limit, pairs=pairs
            )
        assert len(controls) == len(set(controls) - had_control)
        if result and result["failed"]:
            assert all("train.steps" in each["error"] for each in result["failed"])
        elif result:
            assert set(itertools.product(arms, seeds, [steps])) <= self.finished().keys()
            assert len(result["summary"]) == 4 * len({run[0] for run in self.finished()})
            assert self.matches(result["summary"], self.finished(), limit, self.pairs)
            assert all(row["verdict"] != "not comparable" for row in result["summary"])
            self.check_curves(self.out / "report", self.finished())

    @rule(limit=st.sampled_from([None, *LIMITS]), alone=st.booleans(), names_pairs=st.booleans())
    def report(self, limit, alone, names_pairs):
        runs = dict(list(self.finished().items())[:1]) if alone else self.finished()
        options = {"limit": limit, "pairs": self.pairs_file if names_pairs else None}
        result = syntaxjax.report(
            [*runs.values()] if alone else self.out, self.folder / "report", **options
        )
        # A run that could not be measured is named in a note, and is in no mean.
        lacks_some = any("Not measured" in note for note in result["notes"])
        counts = {arm: sum(run[0] == arm for run in runs) for arm in ARMS}
        whole = [
            row for row in result["summary"] if not lacks_some or row["seeds"] == counts[row["arm"]]
        ]
        assert any(self.matches(whole, runs, n, self.pairs) for n in ([limit] if limit else LIMITS))
        self.check_curves(self.folder / "report", runs)

    @rule(with_a_shorter_model=st.booleans())
    def compare(self, with_a_shorter_model):
        paths = list(self.finished().values())
        models = [paths[0], self.fresh.short_run() if with_a_shorter_model else paths[-1]]
        options = {"probes": "uas", "treebank": self.dataset, "sentences": 9}
        first, second = syntaxjax.compare(models, self.pairs_file, **options)["probes"]
        assert second["uas"] == syntaxjax.attention_uas(models[1], self.dataset, limit=9)["uas"]
        assert (first["words"] != second["words"]) == with_a_shorter_model
        assert bool(second["not_comparable"]) == with_a_shorter_model

    @rule(limit=st.sampled_from(LIMITS), at=st.sampled_from([None, "result"]))
    def track(self, limit, at):
        run, path = list(self.finished().items())[-1]
        self.limits_of_curves.add(limit)
        with interrupted(at):
            last = syntaxjax.track(path, "pairs", pairs=self.pairs_file, limit=limit)[-1]
            figures = self.fresh.figures(*run, limit, self.pairs)
            assert last["accuracy"] == figures[ACCURACY]

    @rule(
        seeds=some_seeds,
        epochs=st.sampled_from([1, 1, 2]),
        at=st.sampled_from([None, "checkpoint"]),
    )
    def finetune(self, seeds, epochs, at):
        run, path = next(iter(self.finished().items()))
        expected = np.mean([self.fresh.tuned(*run, seed, epochs) for seed in seeds])
        with interrupted(at):
            try:
                options = TUNING | {"seeds": seeds, "epochs": epochs}
                score = syntaxjax.finetune(path, ROWS, self.folder / "tuned", **options)["score"]
            except syntaxjax.UserError as error:
                assert "was made with another" in str(error)
            else:
                assert score == expected

    @rule()
    def change_the_pairs(self):
        self.pairs = 1 - self.pairs
        write(self.pairs_file, PAIRS[self.pairs])

    @precondition(lambda self: self.dataset.name == "dataset")
    @rule()
    def move_the_dataset(self):
        self.dataset = self.dataset.rename(self.folder / "moved")

    @invariant()
    def nothing_finished_is_lost(self):
        files = [
            *self.out.glob("*/*/probes/*.jsonl"),
            *self.folder.glob("tuned/*/*/predictions.jsonl"),
        ]
        present = {(file, str(record)) for file in files for record in read_records(file)}
        present |= self.finished().keys()
        assert self.kept <= present
        self.kept = present


@pytest.mark.parametrize("sequences", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_any_sequence_of_commands(
    dataset, other_dataset, tmp_path_factory, quick_reports, sequences
):
    fresh = Fresh(dataset, other_dataset, tmp_path_factory.mktemp("fresh"))
    run_state_machine_as_test(
        lambda: Commands(fresh, tmp_path_factory.mktemp("commands")),
        settings=settings(
            max_examples=sequences,
            stateful_step_count=12,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
