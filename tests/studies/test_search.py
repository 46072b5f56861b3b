"""A search inside a study. Most tests stand made-up scores in for training."""

import collections
import json
import logging
import random
import shutil
from pathlib import Path

import pytest
from support import SMALL, write, write_lines

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import Diverged
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.evaluation.request import Request
from syntaxjax.storage.records import read_records
from syntaxjax.storage.study_folder import read_study
from syntaxjax.studies import job, running

RATE, WEIGHT = "optimizer.learning_rate", "tag_head.weight"
GRIDS = {"plain": {RATE: [0.001, 0.01, 0.1]}, "tags": {WEIGHT: [0.5, 1.0, 2.0]}}
ROWS = [
    {"good": f"The {name} sees {n} dogs.", "bad": f"The {name} see {n} dogs.", "paradigm": name}
    for name, size in (("cat", 30), ("cow", 10), ("owl", 2), ("fox", 1))
    for n in range(size)
]


@pytest.fixture
def design(dataset, tmp_path):
    return {
        "overrides": SMALL | {"data.path": str(dataset)},
        "arms": {"plain": {}, "tags": {}},
        "controls": ["tags"],
        "seeds": [0],
        "primary": "pairs",
        "pairs": write_lines(tmp_path / "pairs.jsonl", ROWS),
        "search": {"arms": GRIDS},
    }


def searching(design, **terms):
    return design | {"search": design["search"] | terms}


class Trainer:
    """Notes each job. A search's run gets the entry of `scores`, or raises it."""

    def __init__(self):
        self.jobs, self.scores = [], {}

    def complete(self, done):
        self.jobs.append(done)
        done.trial.run.mkdir(parents=True, exist_ok=True)
        note = {"status": "finished"}
        if done.scoring:
            score = self.scores.get(str(done.trial), self.scores.get(done.trial.arm, 50))
            if isinstance(score, Exception):
                raise score
            note |= {"score": score, "scored_on": done.scoring.digest}
        done.trial.record(note)

    def reported(self):
        return {done.trial.arm: done for done in self.jobs if not done.scoring}

    def searched(self):
        return [done for done in self.jobs if done.scoring]


@pytest.fixture
def trainer(monkeypatch):
    trainer = Trainer()
    monkeypatch.setattr(job.Job, "_complete", lambda self, _: trainer.complete(self))
    monkeypatch.setattr(running, "report", lambda *arguments, **options: {})
    return trainer


def sentences(pairs):
    return {(pair.paradigm, pair.good) for pair in pairs}


@pytest.mark.parametrize(
    ("better", "rate", "weight", "ties"), [("higher", 0.01, 0.5, [2]), ("lower", 0.001, 1.0, [])]
)
def test_the_best_mean_wins_and_the_control_follows(
    design, trainer, tmp_path, better, rate, weight, ties
):
    trainer.scores = {
        "plain+0.001, seed 7": 70,
        "plain+0.001, seed 8": 20,
        "plain+0.01": 60,
        "plain+0.1, seed 7": 99,
        "plain+0.1, seed 8": Diverged("The loss is nan."),
        "tags+1.0": 40,
    }
    design = searching(design, seeds=[7, 8], measure={"name": "pairs", "better": better})
    assert syntaxjax.study(design, tmp_path / "out")["failed"] == []
    configs = {arm: done.config for arm, done in trainer.reported().items()}
    assert configs["plain"].optimizer.learning_rate == rate
    assert configs["tags"].tag_head.weight == configs["tags_control"].tag_head.weight == weight
    assert configs["tags_control"].data.false_syntax == "wrong"

    searches = read_study(tmp_path / "out").searches
    assert list(searches) == ["plain", "tags"]
    assert [candidate["mean"] for candidate in searches["plain"]["candidates"]] == [45, 60, None]
    assert searches["tags"]["ties"] == ties
    edges = [searches[arm]["at_edge"] for arm in searches]
    assert edges == ([[], [WEIGHT]] if better == "higher" else [[RATE], []])


def test_a_failure_holds_its_arm_back_until_it_is_mended(design, trainer, tmp_path):
    trainer.scores = {"tags+2.0": OSError("The disk is full.")}
    failed = syntaxjax.study(design, tmp_path / "out")["failed"]
    assert failed == [{"run": "tags+2.0, seed 1000", "error": "The disk is full."}]
    assert list(trainer.reported()) == ["plain"]
    trainer.scores = {"tags+2.0": 90}
    assert syntaxjax.study(design, tmp_path / "out")["failed"] == []
    assert trainer.reported()["tags"].config.tag_head.weight == 2.0


def test_an_arm_whose_candidates_all_diverge_is_not_trained(design, trainer, tmp_path):
    trainer.scores = {f"plain+{rate}": Diverged("nan") for rate in GRIDS["plain"][RATE]}
    (failure,) = syntaxjax.study(design, tmp_path / "out")["failed"]
    assert "Every candidate of plain diverged" in failure["error"]
    assert list(trainer.reported()) == ["tags", "tags_control"]


def test_a_control_alone_needs_its_arms_search_and_no_other(design, trainer, tmp_path):
    trainer.scores = {"tags+1.0": 90}
    syntaxjax.study(design, tmp_path / "out", arms=["tags_control"])
    assert [done.trial.arm for done in trainer.searched()] == ["tags+0.5", "tags+1.0", "tags+2.0"]
    assert trainer.reported()["tags_control"].config.tag_head.weight == 1.0


def test_shards_in_folders_of_their_own_need_nothing_of_each_other(design, trainer, tmp_path):
    done = [syntaxjax.study(design, tmp_path / name, shard=f"{name}/3") for name in "012"]
    assert [(x["finished"], x["failed"]) for x in done] == [(1, []), (2, []), (0, [])]
    names = [done.trial.arm for done in trainer.searched()]
    assert len(names) == len(set(names)) == 6
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
    assert list(read_study(tmp_path / "0").searches) == ["plain", "tags"]


def test_arms_that_inherit_take_the_baselines_winner_and_wait_for_it(design, trainer, tmp_path):
    design, out = searching(design, inherit=True), tmp_path / "out"
    with pytest.raises(syntaxjax.UserError, match="--arms plain first"):
        syntaxjax.study(design, out, shard="1/2")
    with pytest.raises(syntaxjax.UserError, match="Every arm sets optimizer"):
        syntaxjax.study(design, out, overrides={RATE: 0.5})
    trainer.scores = {"plain+0.01": OSError("The disk is full."), "plain+0.1": 90, "tags+1.0": 90}
    assert syntaxjax.study(design, out, arms=["tags"])["finished"] == 0

    del trainer.scores["plain+0.01"]
    assert syntaxjax.study(design, out)["failed"] == []
    configs = [done.config for done in trainer.reported().values()]
    chosen = [(config.optimizer.learning_rate, config.tag_head.weight) for config in configs]
    assert chosen == [(0.1, 0), (0.1, 1), (0.1, 1)]
    assert read_study(out).searches["tags"]["inherited"] == [RATE]


def test_shorter_runs_keep_the_schedule_and_have_no_curve(design, trainer, tmp_path):
    schedule = {"train.steps": 400, "optimizer.warmup_steps": 40, "probes.names": "pairs"}
    design["arms"]["tags"] = {"tag_head.changes": [(100, 0.1)]}
    syntaxjax.study(searching(design, length=0.25), tmp_path / "out", overrides=schedule)
    short, full = trainer.searched()[-1].config, trainer.reported()["tags"].config
    assert (short.train.steps, short.optimizer.warmup_steps) == (100, 10)
    assert (short.tag_head.changes, short.probes.names) == (((25, 0.1),), "")
    assert (full.train.steps, full.optimizer.warmup_steps, full.probes.names) == (400, 40, "pairs")


def test_a_late_mean_is_tuned_on_a_curve_of_the_tuning_pairs(design, trainer, tmp_path):
    design["primary"] = {"name": "pairs", "last": 2}
    design["overrides"] |= {"probes.names": "uas,pairs", "probes.every": 2}
    syntaxjax.study(searching(design, length=0.5), tmp_path / "out")
    done = trainer.searched()[0]
    assert (done.config.probes.names, done.config.probes.every) == ("pairs", 1)
    assert [done.config.probes.pairs] == done.request.pair_paths != [str(design["pairs"])]


def test_tuning_pairs_are_of_each_paradigm_and_never_reported(design, trainer, tmp_path):
    syntaxjax.study(design, tmp_path / "out")
    tuned = sentences(trainer.searched()[0].request.opened_pairs)
    assert collections.Counter(name for name, _ in tuned) == {"cat": 3, "cow": 1, "owl": 1}
    everything = {(row["paradigm"], row["good"]) for row in ROWS}

    # A later report may name the same pairs in another format and order, and with a limit.
    lines = [f"{x['paradigm']};{x['bad']};{x['good']}" for x in random.Random(0).sample(ROWS, 43)]
    table = write(tmp_path / "pairs.csv", "\r\n".join(["Paradigm;Bad;Good", *lines]), "utf-8-sig")
    stored = Request.from_record(read_study(tmp_path / "out").request)
    later = stored.updated(Request(pairs=table), Catalogue())
    assert sentences(later.opened_pairs) == everything - tuned
    few = sentences(later.with_limit(9).opened_pairs)
    assert (len(few), few & tuned) == (9 + 9 + 1 + 1, set())

    syntaxjax.study(design | {"pairs": table}, tmp_path / "other")
    assert sentences(trainer.searched()[-1].request.opened_pairs) == tuned


def test_the_loss_is_tuned_on_dev_and_reported_on_test(design, trainer, synthetic, tmp_path):
    trees = synthetic[1].read_text().strip().split("\n\n")
    dev, test = (write(tmp_path / f"{n}.conllu", "\n\n".join(trees[n::2]) + "\n\n") for n in (0, 1))
    data, tokenizer = tmp_path / "data", design["overrides"]["data.path"]
    syntaxjax.prepare(synthetic[0], data, dev=dev, test=test, tokenizer=tokenizer, workers=1)
    trainer.scores = {"plain+0.1": 3}
    syntaxjax.study(design | {"primary": "loss"}, tmp_path / "out", overrides={"data.path": data})
    assert {done.config.data.path for done in trainer.searched()} == {str(data)}
    assert {done.config.data.path for done in trainer.reported().values()} == {str(data / "test")}
    assert trainer.reported()["plain"].config.optimizer.learning_rate == 0.1
    assert trainer.reported()["plain"].request.opened_pairs.count == len(ROWS)


class Lines(syntaxjax.Probe):
    """The lines of a file."""

    name = "lines"
    needs = ("files",)
    headline = syntaxjax.Headline("lines", control="")

    def measure(self, model, data):
        return {"lines": 1}


def test_a_probes_files_are_tuned_on_files_of_their_own(design, trainer, tmp_path):
    items = write(tmp_path / "items.csv", "text\nfirst\nsecond\n")
    tuning = write(tmp_path / "tuning.csv", "text\nthird\nfourth\n")
    design |= {"components": [Lines], "files": {"lines": items}, "primary": "lines"}
    with pytest.raises(syntaxjax.UserError, match="whether more lines is better"):
        syntaxjax.study(searching(design, files={"lines": tuning}), tmp_path / "out")
    design["primary"] = {"name": "lines", "better": "higher"}
    both = write(tmp_path / "both" / "some.csv", "text\r\nsecond\r\nthird", "utf-8-sig").parent
    for files, message in (({}, "no tuning items"), ({"lines": both}, "1 of the items.*'second'")):
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.study(searching(design, files=files), tmp_path / "out")

    design = searching(design, files={"lines": tuning})
    syntaxjax.study(design, tmp_path / "out")
    assert trainer.searched()[0].request.files == {"lines": str(tuning)}
    assert trainer.reported()["plain"].config.probes.files == f"lines={items}"
    with pytest.raises(syntaxjax.UserError, match="'third'"):
        syntaxjax.study(design | {"search": None}, tmp_path / "out", files={"lines": both})


def test_a_suite_of_syntaxgym_is_known_by_its_items_under_any_name(design, tmp_path):
    def suite(name, *sentences):
        regions = ([{"region_number": 1, "content": text}] for text in sentences)
        items = [{"conditions": [{"condition_name": "a", "regions": x}]} for x in regions]
        items = [item | {"item_number": number} for number, item in enumerate(items)]
        predictions = [{"type": "formula", "formula": "(1;%a%) > 0"}]
        content = {"meta": {"name": name}, "predictions": predictions, "items": items}
        return {"syntaxgym": write(tmp_path / f"{name}.json", json.dumps(content))}

    design |= {"primary": "syntaxgym", "files": suite("all", "Dogs bark.", "Cats purr.")}
    with pytest.raises(syntaxjax.UserError, match=r"1 of the items.*Cats purr"):
        syntaxjax.study(searching(design, files=suite("few", "Cats purr.")), tmp_path / "out")


def grids(values, key=WEIGHT):
    return {"arms": GRIDS | {"tags": {key: values}}}


@pytest.mark.parametrize(
    ("change", "terms", "message"),
    [
        ({"primary": None}, {}, "needs a measure"),
        ({"primary": "pars"}, {}, "Did you mean pairs"),
        ({"pairs": None}, {}, "--pairs"),
        ({"pairs": [("A dog runs.", "A dog run.")]}, {}, "no tuning items"),
        ({"primary": "loss"}, {}, "no tuning items.*--test"),
        ({"seeds": [0, 1000]}, {}, "seed 1000 is both"),
        ({"search": GRIDS}, None, "search must be like"),
        ({}, {"arms": {"tags": GRIDS["tags"]}}, "plain has 1, tags has 3"),
        ({}, {"arms": GRIDS | {"tags_control": {}}}, "A searched arm"),
        ({}, {"arms": {"plain": {RATE: [0.1]}}}, "two values or more"),
        ({}, grids(range(10**9)), "the most is 64"),
        ({}, grids(0.5), "a list of values"),
        ({}, grids([1, 2, 3], "tag_head.wieght"), "Did you mean tag_head.weight"),
        ({}, grids([0.1, 0.2, 1.5], "model.dropout"), "dropout is 1.5"),
        ({}, grids([1, 2, 2]), "twice"),
        ({}, grids([1, 2, 3], "train.log_every"), "the same model"),
        ({}, {"length": 500}, "share of the reported runs' steps"),
        ({}, {"share": 1}, "below 1"),
        ({}, grids([1, 2, 3], RATE) | {"inherit": True}, "tags would inherit optimizer"),
        ({}, {"steps": 500}, "A search's key"),
    ],
)
def test_a_bad_search_is_refused_and_writes_nothing(design, tmp_path, change, terms, message):
    design = (searching(design, **terms) if terms else design) | change
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.study(design, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_real_search_is_scored_on_its_pairs_and_then_settled(
    design, synthetic, quick_reports, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "syntaxjax")
    out, rates = tmp_path / "out", [0.01, 1e30]
    design |= {
        "config": "causal:tiny",
        "arms": {"plain": {}},
        "controls": [],
        "pairs": synthetic[2],
    }
    design["search"] = {"arms": {"plain": {RATE: rates}}, "share": 0.5}
    result = syntaxjax.study(design, out)
    assert result["failed"] == []
    assert "The study has 3 runs: 2 for the search, and 1 to report." in caplog.text

    (tuning,) = out.glob("search/tuning_pairs*.jsonl")
    tuned = sentences(PairFiles(tuning))
    score = syntaxjax.minimal_pairs(out / "search" / "plain+0.01" / "seed_1000", tuning)["accuracy"]
    record = json.loads((out / "plain" / "search.json").read_text())
    assert [x["mean"] for x in record["candidates"]] == [pytest.approx(100 * score), None]
    rest = [x.as_row() for x in PairFiles(synthetic[2]) if (x.paradigm, x.good) not in tuned]
    expected = syntaxjax.minimal_pairs(out / "plain" / "seed_0", rest)
    assert result["summary"][0]["mean"] == pytest.approx(100 * expected["accuracy"])
    curve = [x for x in read_records(out / "plain" / "seed_0" / "metrics.jsonl") if "probe" in x]
    assert {line["data_hash"] for line in curve} == {expected["data_hash"]}

    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))
    monkeypatch.setattr(running, "report", lambda *arguments, **options: {})
    assert syntaxjax.study(design, out)["failed"] == []
    for changed, message in (
        (searching(design, arms={"plain": {RATE: [0.01, 0.02]}}), "whose values"),
        (design | {"primary": "pairs.margin"}, "whose measure"),
        (design | {"search": None}, "this design has none"),
    ):
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.study(changed, out)


def test_a_stored_search_keeps_its_winner_and_its_tuning_pairs(
    quick_reports, tmp_path, monkeypatch
):
    for version in ("v1", "v4"):
        shutil.copytree(
            Path(__file__).parents[1] / "stored" / version, tmp_path, dirs_exist_ok=True
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))
    stored = json.loads(Path("searched_expected.json").read_text())
    result = syntaxjax.study(stored["design"], "searched_study", pairs="minimal_pairs.csv")
    assert (result["failed"], result["summary"][0]["mean"]) == ([], stored["margin"])
    request = Request.from_record(read_study(tmp_path / "searched_study").request)
    assert request.opened_pairs.count == stored["pairs"] < PairFiles("minimal_pairs.csv").count
