"""After any sequence of commands, every figure equals a fresh run's or the command refused, and
no finished result is lost."""

import contextlib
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
from syntaxjax.storage import results
from syntaxjax.storage.records import read_json, read_records
from syntaxjax.training.checkpoints import Saver

ARMS = {"plain": {}, "fast": {"optimizer.learning_rate": 0.05}}
TINY = SMALL | {"model.layers": 1, "checkpoint.every": 1, "eval.tokens": 1}
LIMITS, SHORT, LONG = (1, 2), "Birds fly.", "The old woman near the river reads."
# Short sentences win, so the accuracy tells which pairs were scored, and how many.
PAIRS = (
    f"good,bad\n{SHORT},{LONG}\n{LONG},{SHORT}\n",
    f"good,bad\n{LONG},{SHORT}\n" + f"{LONG},Dogs.\n",
)
ROWS = [("Birds fly.", 0.0), ("Dogs sing.", 1.0), ("The old woman reads.", 3.0)]
TUNING = {"dev": ROWS, "regression": True, "learning_rate": 0.01}

some_seeds = st.sampled_from([(0,), (1,), (0, 1)])
interruptions = st.sampled_from([None, None, "checkpoint", "result"])


@contextlib.contextmanager
def interrupted(at):
    """Ends the command when it is about to store its second checkpoint or result."""
    owner, name = (Saver, "save") if at == "checkpoint" else (results.Results, "add")
    store, calls = getattr(owner, name), itertools.count()

    def stores_once(*arguments):
        if at and next(calls):
            raise KeyboardInterrupt
        return store(*arguments)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(owner, name, stores_once)
        yield


class Fresh:
    """Each figure from a run of its own, by functions that store nothing."""

    def __init__(self, dataset, folder):
        self.dataset, self.folder = dataset, folder
        for name in ("run", "figures", "tuned"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def run(self, arm, seed, steps):
        config = config_for(self.dataset, TINY | ARMS[arm] | {"seed": seed, "train.steps": steps})
        return syntaxjax.train(config, self.folder / f"{arm}_{seed}_{steps}")

    def figures(self, arm, seed, steps, limit, pairs):
        model, file = self.run(arm, seed, steps), write(self.folder / "pairs.csv", PAIRS[pairs])
        return {
            "Minimal-pair accuracy (%)": syntaxjax.minimal_pairs(model, file, limit=limit)[
                "accuracy"
            ],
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
        self.kept = set()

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

    @initialize()
    def start(self):
        self.study(("plain",), (0,), 2, 1, None)

    @rule(
        arms=st.sampled_from([("plain",), ("fast",), ("plain", "fast")]),
        seeds=some_seeds,
        steps=st.sampled_from([2, 2, 3]),
        limit=st.sampled_from(LIMITS),
        at=interruptions,
    )
    def study(self, arms, seeds, steps, limit, at):
        design = {
            "arms": ARMS,
            "overrides": TINY | {"data.path": self.dataset, "train.steps": steps},
        }
        result = None
        with interrupted(at):
            options = {"arms": arms, "seeds": seeds, "limit": limit, "pairs": self.pairs_file}
            result = syntaxjax.study(design, self.out, **options)
        if result and result["failed"]:
            assert all("train.steps" in each["error"] for each in result["failed"])
        elif result:
            assert set(itertools.product(arms, seeds, [steps])) <= self.finished().keys()
            assert len(result["summary"]) == 3 * len({run[0] for run in self.finished()})
            assert self.matches(result["summary"], self.finished(), limit, self.pairs)

    @rule(limit=st.sampled_from([None, *LIMITS]), alone=st.booleans(), names_pairs=st.booleans())
    def report(self, limit, alone, names_pairs):
        runs = dict(list(self.finished().items())[:1]) if alone else self.finished()
        options = {"limit": limit, "pairs": self.pairs_file if names_pairs else None}
        result = syntaxjax.report(
            [*runs.values()] if alone else self.out, self.folder / "report", **options
        )
        requests = itertools.product(
            [limit] if limit else LIMITS, [self.pairs] if names_pairs else (0, 1)
        )
        # A run that could not be measured is named in a note, and is in no mean.
        lacks_some = any("Not measured" in note for note in result["notes"])
        counts = {arm: sum(run[0] == arm for run in runs) for arm in ARMS}
        whole = [
            row for row in result["summary"] if not lacks_some or row["seeds"] == counts[row["arm"]]
        ]
        assert any(self.matches(whole, runs, *request) for request in requests)

    @rule(limit=st.sampled_from(LIMITS), at=st.sampled_from([None, "result"]))
    def track(self, limit, at):
        run, path = list(self.finished().items())[-1]
        with interrupted(at):
            last = syntaxjax.track(path, "pairs", pairs=self.pairs_file, limit=limit)[-1]
            figures = self.fresh.figures(*run, limit, self.pairs)
            assert last["accuracy"] == figures["Minimal-pair accuracy (%)"]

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
def test_any_sequence_of_commands(dataset, tmp_path_factory, quick_reports, sequences):
    fresh = Fresh(dataset, tmp_path_factory.mktemp("fresh"))
    run_state_machine_as_test(
        lambda: Commands(fresh, tmp_path_factory.mktemp("commands")),
        settings=settings(
            max_examples=sequences,
            stateful_step_count=12,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
