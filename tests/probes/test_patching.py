"""Patching and DAS, on a model whose circuit is known."""

import json
import shutil

import numpy as np
import pandas
import pytest
from probes import planted
from support import SMALL, command, write, write_lines

import syntaxjax
from syntaxjax.eval_data.patching.reader import read_tasks
from syntaxjax.inference import patching

FULL = 2 * planted.MARGIN  # the log odds of turning the subject's number round
#: The subject's state has its number until the planted head reads it, and then the last word's.
CIRCUIT = {(0, 2), (1, 2), (2, 5), (3, 5)}
PLACES = ["tree", "cars", "old wall", "old lakes"]
TEMPLATE = {
    "templates": ["the {subject} {preposition} the {place}"],
    "label": ["subject", "preposition", "place"],
    "result_prepend_space": True,
    "labels": {"singular": ["sleeps", "sings"], "plural": ["sleep", "sing"]},
    # The words after the subject differ between base and source too, but say nothing of number.
    "variables": {
        "subject": {"singular": ["dog", "cat", "king"], "plural": ["dogs", "cats", "kings"]},
        "preposition": {"singular": ["near", "behind"], "plural": ["near", "behind"]},
        "place": {"singular": PLACES, "plural": PLACES},
    },
}
ROW = {"base": "the dog near", "source": "the dogs near", "base_next": "runs", "source_next": "run"}


@pytest.fixture
def templates(tmp_path):
    return write(tmp_path / "templates.json", json.dumps({"number": TEMPLATE}))


def by_site(result, key="log_odds"):
    return {(row["layer"], row["word"]): row[key] for row in result["words"]}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("gradient", [False, True])
def test_patching_finds_the_planted_circuit_and_nothing_else(templates, gradient):
    result = syntaxjax.activation_patching(
        planted.planted_model(), templates, limit=20, heads=True, gradient=gradient, control=False
    )
    sites = by_site(result)
    assert len(sites) == (planted.LAYERS + 1) * 5
    assert sites == pytest.approx({site: FULL * (site in CIRCUIT) for site in sites}, abs=1e-3)
    heads = {(row["layer"], row["head"]): row["log_odds"] for row in result["heads"]}
    assert len(heads) == planted.LAYERS * planted.HEADS
    assert heads == pytest.approx({head: FULL * (head == planted.HEAD) for head in heads}, abs=1e-3)
    assert (result["log_odds"], result["accuracy"]) == pytest.approx((FULL, 1), abs=1e-3)
    if gradient:  # the circuit is linear
        assert result["tasks"]["number"]["gradient_largest_error"] < 1e-3
        exact = {(x["layer"], x["word"]) for x in result["words"] if "exact_log_odds" in x}
        assert exact > CIRCUIT


def test_das_finds_the_planted_direction_and_nothing_else(templates, tmp_path):
    result = syntaxjax.causal_direction(
        planted.planted_model(),
        templates,
        limit=16,
        layers=[1, 2],
        learning_rate=0.1,
        control_words=["tree", "car"],
        directions=tmp_path / "directions.npz",
        figure=tmp_path / "das.pdf",
    )
    for site, value in by_site(result).items():
        assert value == pytest.approx(FULL * (site in CIRCUIT), abs=FULL / 10), site
    fitted = np.load(tmp_path / "directions.npz")
    for method in ("das", "probe", "mean"):
        assert np.abs(fitted[f"number/{method}"][[0, 1], [1, 4]] @ planted.DIRECTION).min() > 0.9
    rivals = {row["direction"]: row["log_odds"] for row in result["directions"]}
    assert rivals["random"] < FULL / 4 < FULL * 0.8 < min(rivals["probe"], rivals["mean"])
    assert result["selectivity"] > FULL / 2 > result["control_log_odds"]
    assert (tmp_path / "das.pdf").read_bytes().startswith(b"%PDF")


def test_an_empty_region_adds_no_state_to_its_directions(tmp_path):
    """The last word's state would stand in for it, and that has the subject's number."""
    variables = TEMPLATE["variables"] | {"adjective": ["", "old"], "place": ["tree", "cars"]}
    template = TEMPLATE | {
        "templates": ["the {subject} {preposition} the {adjective} {place}"],
        "label": ["subject", "preposition"],
        "variables": variables,
    }
    file = write(tmp_path / "optional.json", json.dumps(template))
    options = {"limit": 4, "layers": [2], "steps": 10, "control_words": ["tree", "car"]}
    syntaxjax.causal_direction(
        planted.planted_model(), file, directions=tmp_path / "a.npz", **options
    )
    *_, adjective, place = np.abs(
        np.load(tmp_path / "a.npz")["optional/mean"][0] @ planted.DIRECTION
    )
    assert adjective < 0.1 < 0.9 < place


def test_rows_of_unequal_length_keep_their_numbers_in_any_grouping(tmp_path, monkeypatch):
    model, rows, items = planted.planted_model(), planted.patching_rows(12), tmp_path / "items"
    monkeypatch.setattr(patching, "_STORED", 1)  # one item at a time
    result = syntaxjax.activation_patching(
        model, pandas.DataFrame(rows), items=items, control=False
    )
    lengths = [len(row["base"].split()) for row in rows]
    assert set(lengths) == {5, 6}
    expected = {
        (row, layer, word): FULL * (word == (2 if layer < 2 else length))
        for row, length in enumerate(lengths, 1)
        for layer in range(planted.LAYERS + 1)
        for word in range(1, length + 1)
    }
    written = {(x["row"], x["layer"], x["word"]): x["log_odds"] for x in lines_of(items)}
    assert written == pytest.approx(expected, abs=1e-3)
    assert result["words"][-1]["text"] == "last"
    assert (result["log_odds"], by_site(result)[3, 6]) == pytest.approx((FULL, FULL), abs=1e-3)


def test_the_best_word_is_chosen_on_other_items_and_copies_count_once():
    model, first = planted.planted_model(), planted.patching_rows(1)[0]
    wrong = {**planted.patching_rows(3)[2]}
    wrong["base_next"], wrong["source_next"] = wrong["source_next"], wrong["base_next"]
    # Each row's best word is the other's worst. A choice in sample would never give less than 0.
    once = syntaxjax.activation_patching(model, [first, wrong], control=False)
    assert once["log_odds"] == pytest.approx(-FULL / 2, abs=1e-3)
    copied = syntaxjax.activation_patching(model, [first, wrong] * 5, control=False)
    assert copied["interval"] == pytest.approx(once["interval"], abs=1e-3)
    assert copied["words"][1]["interval"] == pytest.approx(once["words"][1]["interval"], abs=1e-3)


def test_an_ablated_head_carries_nothing():
    ablated = syntaxjax.ablate(planted.planted_model(), [planted.HEAD], replace_with="zero")
    result = syntaxjax.activation_patching(ablated, planted.patching_rows(4), control=False)
    assert max(map(abs, by_site(result).values())) < 1e-3


def test_a_template_links_its_variables_and_may_have_an_empty_region(tmp_path):
    template = {
        "templates": ["{start}{the} dog {clause.verb} the {clause.noun}"],
        "label": ["start", "the"],
        "result_prepend_space": False,
        "labels": {"open": [" they"], "whole": ["."]},
        "variables": {
            "start": {"open": ["As"], "whole": [""]},
            "the": {"open": [" the"], "whole": ["The"]},
            "clause.verb": ["ate", "dug up"],
            "clause.noun": ["food", "bone"],
        },
    }
    file = write(tmp_path / "some.json", json.dumps({"a": TEMPLATE, "b": template}), "utf-8-sig")
    (task,) = read_tasks(file, ["b"], "utf-8").tasks
    assert task.columns == ["{start}", "{the}", "dog", "{clause.verb}", "the", "{clause.noun}"]
    assert {item.base[:3] for item in task.items} == {
        ("As the dog ate the food", (2, 6, 10, 14, 18, 23), " they"),
        ("As the dog dug up the bone", (2, 6, 10, 17, 21, 26), " they"),
        ("The dog ate the food", (0, 3, 7, 11, 15, 20), "."),
        ("The dog dug up the bone", (0, 3, 7, 14, 18, 23), "."),
    }


@pytest.mark.parametrize(
    ("probe", "rows", "options", "message"),
    [
        ("activation_patching", [ROW, ROW | {"base": "the dog"}], {}, "row 2: base has 2 words"),
        ("activation_patching", [ROW], {"layers": [4]}, "no layer 4 .* numbered 0 to 3"),
        ("activation_patching", [ROW], {"layers": [3], "heads": True}, "No block reads layer 3"),
        ("activation_patching", [ROW | {"base_next": "run"}], {}, "have the same tokens"),
        ("activation_patching", [{"base": "the dog"}], {}, "needs the columns base, source"),
        ("activation_patching", [ROW], {"figure": "map.svg"}, "ends in .png or .pdf"),
        ("activation_patching", None, {"tasks": ["gender"]}, "must be one of: agreement"),
        ("causal_direction", planted.patching_rows(20), {}, "Add base_type and source_type"),
        ("causal_direction", [ROW], {}, "no item left to fit on"),
        ("causal_direction", [ROW], {"control_words": ["dog"]}, "must be two words"),
    ],
)
def test_a_mistake_is_named(probe, rows, options, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        getattr(syntaxjax, probe)(planted.planted_model(), rows, **options)


@pytest.mark.slow
def test_eval_track_and_a_report_agree(causal, tmp_path, capsys, quick_reports):
    run = shutil.copytree(causal.run.path, tmp_path / "run")
    rows = write_lines(tmp_path / "rows.jsonl", planted.patching_rows(4))
    flags = "--model", run, "--limit", 4
    own = command(
        capsys, "eval", "patching", *flags, "--data", rows, "--figure", tmp_path / "a.png"
    )
    curve = command(capsys, "track", *flags, "--probes", "patching", "--files", f"patching={rows}")
    points = [row["patching"] for row in curve["headlines"]]
    assert (points[0], points[-1]) == pytest.approx((own["untrained_log_odds"], own["log_odds"]))

    other = shutil.copytree(causal.run.path, tmp_path / "other")
    default = syntaxjax.activation_patching(causal, limit=4)
    summary = syntaxjax.report(other, tmp_path / "report", probes=["patching"], limit=4)["summary"]
    (row,) = (row for row in summary if row["measure"].startswith("Patching"))
    assert row["mean"] == pytest.approx(default["log_odds"])
    assert list(tmp_path.glob("report/figures/patching_*.png"))


@pytest.mark.slow
def test_das_runs_in_a_study(dataset, tmp_path, quick_reports):
    rows = planted.patching_rows(8)
    for row in rows:
        is_plural = row["source_next"].endswith("s")
        row["base_type"], row["source_type"] = ("pl", "sg") if is_plural else ("sg", "pl")
    file, options = write_lines(tmp_path / "rows.jsonl", rows), {"steps": 2, "layers": [1]}
    keys = {"data.path": str(dataset), "train.steps": 2, "probe_arguments": {"das": options}}
    design = {"config": "causal:tiny", "overrides": SMALL | keys, "arms": {"only": {}}}
    design |= {"primary": "loss", "measures": ["das", "das.selectivity"]}
    report = syntaxjax.study(design, tmp_path / "out", seeds=[0], files={"das": file})
    direct = syntaxjax.causal_direction(tmp_path / "out/only/seed_0", file, **options)
    means = {row["measure"]: row["mean"] for row in report["summary"]}
    assert means["DAS: log odds (nats)"] == pytest.approx(direct["log_odds"])
    assert means["DAS: selectivity (nats)"] == pytest.approx(direct["selectivity"])
    assert len(list(tmp_path.glob("out/report/figures/das_*.png"))) == 2
