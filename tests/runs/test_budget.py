import json

import pytest
from support import config_for, logged

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.runs.export import model_card
from syntaxjax.runs.series import open_series


def test_a_budget_in_words_is_kept_and_its_checkpoints_are_exported(dataset, tmp_path, caplog):
    longer = syntaxjax.train(config_for(dataset, {"train.steps": 12}), tmp_path / "longer")
    seen = logged(longer.run.path, "words_seen")
    marks = (int(seen[2]) + 1, int(seen[6]), 1_000_000)
    settings = {"train.words": int(seen[9]) - 1, "train.epochs": 5.0, "checkpoint.words": marks}
    model = syntaxjax.train(config_for(dataset, settings), tmp_path / "run")
    assert model.step == 9
    assert logged(tmp_path / "run", "learning_rate")[-1] == pytest.approx(2e-3 / 9)
    assert "no checkpoint at 1,000,000" in caplog.text

    folders = syntaxjax.export(tmp_path / "run", tmp_path / "out", by_words=True)
    assert [each.name for each in folders] == [*(f"chck_{n / 1e6:g}M" for n in marks), "main"]
    for folder, step in zip(folders, (3, 7, 9, 9), strict=True):
        card = (folder / "README.md").read_text()
        assert f"Words seen: {seen[step - 1]:,.0f} " in card
        assert (f"ended after {seen[8]:,.0f} words" in card) == (folder.name == "chck_1M")
    assert "its last weights go to chck_1M" in caplog.text
    assert list(open_series(tmp_path / "out").checkpoints) == [*marks[:2], seen[8]]
    assert "fine-tunes on 512 tokens. This model takes 64" in caplog.text
    with pytest.raises(syntaxjax.UserError, match=r"checkpoint\.words"):
        syntaxjax.export(longer, tmp_path / "other", by_words=True)


def test_an_epoch_has_the_words_of_the_text(dataset, tmp_path):
    words = sum(len(sentence.text.split()) for sentence in Dataset(dataset).train)
    settings = {"train.epochs": 2.0, "train.log_every": 1000, "checkpoint.words": (2 * words,)}
    model = syntaxjax.train(config_for(dataset, settings), tmp_path)
    assert 2 * words - 8 * 32 < logged(tmp_path, "words_seen")[-1] <= 2 * words
    marks = json.loads((tmp_path / "run.json").read_text())["word_checkpoints"]
    assert marks == {str(2 * words): model.step}


def test_a_budget_below_one_batch_is_refused(dataset, tmp_path):
    with pytest.raises(syntaxjax.UserError, match="One batch"):
        syntaxjax.train(config_for(dataset, {"train.words": 5}), tmp_path / "run")


def test_the_card_counts_the_words_of_our_own_parser_alone(masked, monkeypatch):
    facts = masked.run.record["dataset"]
    monkeypatch.setitem(facts, "parser", {"name": "en_pipeline", "version": "0"})
    assert "unknown, and are not counted" in model_card(masked, "masked")
    facts["parser"]["training_words"] = 1000
    assert f"that is {facts['train']['whitespace_words'] + 1000:,} words" in model_card(
        masked, "masked"
    )


@pytest.mark.parametrize("variant", ["masked", "causal", "hybrid", "hybrid_strict"])
def test_the_babylm_config_has_the_challenges_checkpoints(variant):
    config = syntaxjax.load_config(f"babylm:{variant}")
    expected = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100]
    if variant == "hybrid_strict":
        expected += [200, 300, 400, 500, 600, 700, 800, 900, 1000]
    assert [n // 10**6 for n in config.checkpoint.words] == expected
    assert config.train.words == config.checkpoint.words[-1]
    assert config.model.max_positions >= 512
