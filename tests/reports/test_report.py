import csv
import json
import os
import shutil

import jax
import numpy as np
import pytest
from support import SMALL, logged

import syntaxjax
from syntaxjax.evaluation.curves import ArmHistories, curves_and_onsets
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.records import History, parse_lines
from syntaxjax.probes.table_formats import Table, in_latex
from syntaxjax.reports.arms import collect
from syntaxjax.storage.paths import without_folders

HOSTILE = "=1+$x_{<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def compared(dataset, synthetic, tmp_path_factory):
    """A finished study of two arms and two seeds."""
    folder = tmp_path_factory.mktemp("study")
    watched = {"probes.names": "uas,pairs", "probes.every": 2, "probes.limit": 2}
    design = {
        "question": "Is <b>this</b> & that text?",
        "arms": {"plain": {}, "smooth": {"smoothing.kind": "syntactic"}},
        "overrides": SMALL | watched | {"data.path": dataset},
        "seeds": [0, 1],
    }
    assert not syntaxjax.study(design, folder, pairs=synthetic[2], limit=3)["failed"]
    return folder


def test_arms_of_a_seed_share_weights_and_batches(compared):
    def start(arm, seed):
        run = compared / arm / f"seed_{seed}"
        weights = jax.tree.leaves(syntaxjax.load_model(run / "checkpoints" / "0").params)
        return np.concatenate(list(map(np.ravel, weights))), logged(run, "cross_entropy")

    plain, smooth, other = start("plain", 0), start("smooth", 0), start("plain", 1)
    np.testing.assert_array_equal(plain[0], smooth[0])
    assert plain[1][0] == pytest.approx(smooth[1][0], rel=1e-6)
    assert plain[1][-1] != smooth[1][-1]
    assert not np.array_equal(plain[0], other[0])


def test_the_summary_has_what_the_probes_and_the_log_give(compared, synthetic):
    with (compared / "report" / "tables" / "summary.csv").open() as file:
        rows = {(row["Measure"], row["Arm"]): row for row in csv.DictReader(file)}
    direct = {
        "Held-out cross-entropy (nats)": lambda run: logged(run, "dev_cross_entropy")[-1],
        "Attention UAS (%)": lambda run: 100 * syntaxjax.attention_uas(run, limit=30)["uas"],
        "Minimal-pair accuracy (%)": lambda run: (
            100 * syntaxjax.minimal_pairs(run, synthetic[2], limit=3)["accuracy"]
        ),
    }
    for name, measure in direct.items():
        plain, smooth = (
            np.mean([measure(compared / arm / f"seed_{seed}") for seed in (0, 1)])
            for arm in ("plain", "smooth")
        )
        assert float(rows[name, "smooth"]["Mean"]) == pytest.approx(smooth)
        assert float(rows[name, "smooth"]["Difference"]) == pytest.approx(smooth - plain)


def test_a_report_can_lead_with_chosen_paradigms_and_says_that_it_chose_late(
    compared, synthetic, tmp_path, monkeypatch
):
    monkeypatch.setattr(syntaxjax.Plot, "files", lambda plot: {f"figures/{plot.name}.png": b""})
    runs = [compared / "plain" / f"seed_{seed}" for seed in (0, 1)]
    direct = [syntaxjax.minimal_pairs(run, synthetic[2], limit=3)["paradigms"] for run in runs]
    name = next(iter(direct[0]))
    result = syntaxjax.report(compared, tmp_path, primary={"name": "pairs.margin", "only": [name]})
    margin = np.mean([paradigms[name]["margin"] for paradigms in direct])
    assert result["summary"][0]["mean"] == pytest.approx(margin, abs=1e-4)
    assert "chosen after results were seen" in result["answer"]
    assert (tmp_path / "figures" / f"pairs_margin_{name}_over_time.png").exists()


def test_a_primary_measure_on_other_pairs_than_the_studys_counts_as_chosen_late(
    compared, synthetic, tmp_path
):
    study = shutil.copytree(compared, tmp_path / "study")
    record = json.loads((study / "study.json").read_text())
    primary = Measure.of("pairs").as_record()
    record |= {"primary": primary, "planned_primary": primary}
    (study / "study.json").write_text(json.dumps(record))
    moved = shutil.copy(synthetic[2], tmp_path)
    assert not collect(study, None, Request(pairs=moved)).primary_is_late
    assert collect(study, None, Request(limit=2)).primary_is_late
    assert collect(study, None, Request()).primary_is_late  # it keeps the last limit


def test_each_figure_is_also_a_png_and_a_pdf(compared):
    figures = compared / "report" / "figures"
    names = {path.stem for path in figures.iterdir()}
    assert names >= {"loss_over_time", "uas_over_time", "pairs_over_time", "anisotropy_by_layer"}
    assert names >= {"primary", "pairs_margin_over_time", "frequency_bias_by_group"}
    assert names >= {"frequency_scatter_smooth", "heads_smooth", "arcs_plain"}
    on_page = [name for name in names if not name.endswith(("_against_baseline", "_narrow"))]
    assert (compared / "report" / "index.html").read_text().count("<img") == len(on_page)
    for name in names:
        assert (figures / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (figures / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_text_stays_text_in_tables():
    files = Table("t", "", ["Token", "Value"], [["=A1", -1.5], ["50%_\\x{", None]]).files()
    assert files["tables/t.csv"].decode().splitlines()[1:] == ["'=A1,-1.5", "50%_\\x{,"]
    latex = files["tables/t.tex"].decode().splitlines()
    assert latex[4:6] == [r"=A1 & $-$1.5 \\", r"50\%\_\textbackslash{}x\{ &  \\"]


@pytest.fixture(scope="module")
def loose(compared, tmp_path_factory):
    """A report on plain runs, one of them with an awkward name."""
    folder = tmp_path_factory.mktemp("loose")
    named = shutil.copytree(compared / "smooth" / "seed_0", folder / HOSTILE)
    runs = [compared / "plain" / "seed_0", named, compared / "plain" / "seed_1"]
    return syntaxjax.report(runs, folder / "report")


def test_runs_that_differ_in_their_seed_alone_form_an_arm(loose):
    assert {(row["arm"], row["seeds"]) for row in loose["summary"]} == {("plain", 2), (HOSTILE, 1)}


def test_an_onset_between_sparse_probes_is_marked_and_a_failed_run_is_named(compared, tmp_path):
    study = shutil.copytree(compared, tmp_path / "study")
    note = study / "smooth" / "seed_1.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"status": "failed", "error": "OOM"}))

    def drawn(lines):
        arm = ArmHistories("plain", 0, {0: History.of([], parse_lines(lines))})
        return curves_and_onsets([arm], "Step")

    curve = {n: min(0.55, max(0.2, 0.2 + (n - 400) / 1000)) for n in range(0, 2001, 100)}
    lines = [{"step": n, "probe": "uas", "uas": uas, "words": 1300} for n, uas in curve.items()]
    plot, table = drawn(lines)
    assert table.rows == [["plain", 0, "structure", 400, 300, 500, 200]]
    assert "diamond" in plot.caption
    (dip,) = drawn([line | {"uas": 0.02 if line["step"] == 400 else 0.2} for line in lines])
    assert "diamond" not in dip.caption
    assert collect(study, None, Request()).left_out == {"failed: OOM": ["smooth 1"]}


def test_a_folder_of_other_files_is_not_overwritten(compared, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(syntaxjax.UserError, match="not empty"):
        syntaxjax.report(compared, tmp_path)


@pytest.mark.slow
def test_a_browser_shows_the_page_with_no_error_and_no_request(loose, compared):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in (*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    pages = {compared / "report" / "index.html": "Is <b>this</b> &", loose["report"]: HOSTILE}
    with webdriver.Chrome(options, service) as browser:
        phone = {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        for page, text in pages.items():
            browser.get_log("performance")
            browser.get(f"file://{page}")
            events = [json.loads(e["message"])["message"] for e in browser.get_log("performance")]
            sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
            asked = {each["request"]["url"] for each in sent}
            assert {url for url in asked if not url.startswith("data:")} == {f"file://{page}"}
            assert browser.get_log("browser") == []
            browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = 1)")
            assert text in browser.execute_script("return document.body.innerText")
            assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
            assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")


def test_an_arm_that_has_learned_only_frequencies_is_marked(loose):
    assert any(note.startswith("plain has learned little more") for note in loose["notes"])


def test_latex_has_a_stand_in_for_each_character_that_pdflatex_lacks():
    assert in_latex("café—Straße") == "café—Straße"
    assert in_latex("aー") == r"a{\ifdefined\Umathchar ー\else[U+30FC]\fi}"
    assert in_latex("ð") == r"{\ifdefined\Umathchar ð\else[U+00F0]\fi}"


def test_a_report_holds_no_absolute_path_and_names_what_is_missing(compared, tmp_path):
    study = shutil.copytree(compared, tmp_path / "study")
    note = study / "smooth" / "seed_1.json"
    failed = {"status": "failed", "error": f"{study}/smooth/seed_1/run.json is damaged."}
    note.write_text(json.dumps(json.loads(note.read_text()) | failed))
    out = tmp_path / "report"
    result = syntaxjax.report(study, out, references=[study / "plain" / "seed_0"])

    texts = [file.read_text() for file in out.rglob("*.*") if file.suffix not in (".png", ".pdf")]
    assert len(texts) > 10 and not any(str(tmp_path.parent) in text for text in texts)
    assert "run.json is damaged" in (out / "index.html").read_text()
    assert "Missing from smooth: seed 1: failed." in (out / "tables" / "results.md").read_text()
    assert "smooth 1 of 2" in (out / "tables" / "phenomena.tex").read_text().replace("\n% ", " ")
    assert "plain/seed_0" in {row["arm"] for row in result["summary"]}
    assert syntaxjax.report(study, out)["summary"] == result["summary"]  # it finds the reference


def test_a_verdict_on_pairs_counts_the_noise_of_the_pairs(compared):
    rows = json.loads((compared / "report" / "report.json").read_text())["summary"]
    accuracy, margin = (x for x in rows if x["measure"].startswith("Minimal") and x["against"])
    for row in (accuracy, margin):
        assert row["noise"] == "seeds and items" and row["low"] < row["difference"] < row["high"]


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("From /home/me/models/tiny.", "From tiny."),
        ("a=/x/plain/seed_0/checkpoints/30, b", "a=plain/seed_0/checkpoints/30, b"),
        ('{"data": "/x/blimp/"}', '{"data": "blimp/"}'),
        ("`/home/a/b.py`, a.txt,/home/a/b.txt, ref:/home/a/c", "`b.py`, a.txt,b.txt, ref:c"),
        ("/content/drive/My Drive/me/x.txt is gone. See a/b.", "x.txt is gone. See a/b."),
        ("google/flan-t5, and/or 1 / 2, https://a.org/b/c", None),
    ],
)
def test_shared_text_loses_its_folders_and_nothing_else(text, shared):
    assert without_folders(text) == (shared or text)
