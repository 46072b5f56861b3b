"""Testbeds, users' own files in their layout, and the probe that scores them."""

import json
from pathlib import Path

import pytest
from support import command, config_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.grammars.tasks import TASKS, draw_sets
from syntaxjax.eval_data.rule_tests import find_tests, read_items

QUESTIONS = [
    "the hen that does rest doesn't jump . quest\tdoesn't the hen that does rest jump ?",
    "the hens that don't rest do jump . quest\tdo the hens that don't rest jump ?",
    "the hen that doesn't rest does jump . quest\tdoes the hen that doesn't rest jump ?",
    "the hens that do rest don't jump . quest\tdon't the hens that do rest jump ?",
]
FITS_BOTH_RULES = "the hen does rest . quest\tdoes the hen rest ?"
BRACKETED = [
    "[ [ [ the hen ] [ does rest ] ] . ] quest\t[ does [ [ the hen ] rest ] ] ?",
    "[ [ [ the hens ] [ do rest ] ] . ] decl\t[ [ the hens ] [ do rest ] ] .",
]


def own_files(folder, **sets):
    for name, lines in sets.items():
        write(folder / f"question.{name}", "\n".join(lines))
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_the_deciding_word_is_the_one_that_the_tree_gives(task, tmp_path):
    lines = draw_sets(task, 0.3, lines=0, seed=0)["gen"]
    path = write(tmp_path / "lines.gen", "".join(line.as_row() for line in lines))
    for line, item in zip(lines, read_items(find_tests(path))["gen"], strict=True):
        main = next(at for at, word in enumerate(line.target) if not word.head)
        if task == "questions":
            assert (item.deciding, line.target[0].head) == (0, main + 1)
            assert item.linear == next(word.form for word in line.source if word.tag == "AUX")
        else:
            verb = line.target[main]
            assert item.deciding == main
            assert {item.linear, verb.form} == {verb.lemma, verb.lemma + "s"}


def test_a_verb_that_is_the_same_in_both_tenses_still_counts(tmp_path):
    rows = [
        "the hen that the yaks read slept . PRESENT\tthe hen that the yaks read sleeps .",
        "the hens by the yak read . PRESENT\tthe hens by the yak read .",
        "the hen by the yaks read . PRESENT\tthe hen by the yaks reads .",
        "the hen slept . PAST\tthe hen slept .",
    ]
    items = read_items(find_tests(write(tmp_path / "tense.gen", "\n".join(rows))))["gen"]
    assert [item[1:] for item in items] == [(6, ""), (5, "reads"), (5, "read")]


def test_scores_equal_those_of_generating_with_words_of_several_pieces(tmp_path, capsys):
    """The model learns four lines by heart: two by the right rule, one not, and one half right."""
    lines = [line.replace("\t", " ") for line in QUESTIONS]
    lines[2] = lines[2].replace("quest does ", "quest doesn't ")
    lines[3] = lines[3].replace("jump ?", "jump ? ?")
    tokenizer = tmp_path / "pieces"  # in which "doesn't" begins with the piece of "does"
    syntaxjax.prepare(
        ["does do the hen hens that rest jump quest ."] * 9, tokenizer, vocab_size=300
    )
    text, dataset = write(tmp_path / "text.txt", "\n".join(lines * 8)), tmp_path / "dataset"
    syntaxjax.prepare(text, dataset, dev=["the hen does rest ."], tokenizer=tokenizer)
    settings = {"train.steps": 200, "train.log_every": 100, "optimizer.learning_rate": 2e-2}
    model = syntaxjax.train(config_for(dataset, settings, "causal:tiny"), tmp_path / "run")
    does, does_not = (model.tokenizer.encode_word(word) for word in ("does", "doesn't"))
    assert does_not[: len(does)] == does

    prompts = [line.partition("\t")[0] for line in QUESTIONS]
    outputs = syntaxjax.generate(model, prompts, max_tokens=20)
    assert [prompt + output for prompt, output in zip(prompts, outputs, strict=True)] == lines
    folder = own_files(tmp_path / "own", gen=[FITS_BOTH_RULES, *QUESTIONS], test=QUESTIONS[:2])
    items = tmp_path / "items"
    flags = "--model", tmp_path / "run", "--data", folder, "--items", items
    result = command(capsys, "eval", "hierarchy", *flags)
    keys = "accuracy", "linear", "exact", "lines", "test_accuracy", "test_exact", "test_lines"
    assert [result[key] for key in keys] == [0.75, 0.25, 0.5, 4, 1, 1, 2]
    written = [json.loads(line) for line in items.read_text().splitlines()]
    assert [line["accuracy"] for line in written[:4]] == [True, True, False, True]


def test_a_masked_model_is_refused(masked, tmp_path):
    with pytest.raises(syntaxjax.UserError, match="Name a causal model"):
        syntaxjax.hierarchical_generalisation(masked, own_files(tmp_path, gen=QUESTIONS))


def test_a_generalisation_set_that_fits_both_rules_is_refused(tmp_path):
    with pytest.raises(syntaxjax.UserError, match="no generalisation set"):
        syntaxjax.hierarchical_generalisation("unread", own_files(tmp_path, gen=[FITS_BOTH_RULES]))


def test_a_generated_testbed_has_a_token_for_each_word_and_is_made_once(tmp_path, capsys):
    made = command(capsys, "testbed", "--out", tmp_path, "--lines", 500, "--task", "tense")
    dataset, lines = Dataset(made["dataset"]), Path(made["lines"], "tense.train").read_text()
    assert dataset.train.counts["tokens"] == len(lines.split())
    assert dataset.train.counts["sentences_with_trees"] == len(lines.splitlines()) == 500
    assert dataset.manifest["synthetic"]
    assert list(find_tests(tmp_path)) == ["gen", "test"]
    with pytest.raises(syntaxjax.UserError, match="another task"):
        syntaxjax.testbed(tmp_path, lines=500)


@pytest.mark.parametrize("has_trees", [True, False])
def test_a_users_files_open_with_or_without_trees(tmp_path, has_trees):
    plain = [line.replace("[ ", "").replace(" ]", "") for line in BRACKETED]
    own = own_files(tmp_path / "own", train=BRACKETED if has_trees else plain, gen=QUESTIONS)
    write(own / "question.dev", "[ the hens do jump . ] decl\t[ the hens do jump . ]")
    made = syntaxjax.testbed(tmp_path / "out", inputs=own)
    assert Path(made["lines"], "own.train").read_text().splitlines() == plain
    train = Dataset(made["dataset"]).train
    assert (train.counts["tokens"], train.counts["sentences_with_brackets"]) == (22, 2 * has_trees)
    if has_trees:
        shared = train.columns["word_shared_brackets"][:11].tolist()
        assert shared == [0, 4, 3, 4, 2, 1, 1, 3, 5, 4, 2]


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        ({}, {"task": "passive"}, "questions, tense"),
        ({}, {"centre_embedded": 5}, "from 0 to 1"),
        ({}, {"lines": 10**7}, "500,000"),
        ({"train": QUESTIONS, "gen": QUESTIONS}, {"seed": 1}, "Drop them"),
        ({"gen": QUESTIONS}, {}, "training set"),
        ({"train": QUESTIONS, "test": QUESTIONS}, {}, "no generalisation set"),
        ({"train": QUESTIONS, "gen": QUESTIONS, "old.gen": QUESTIONS}, {}, "several gen sets"),
        ({"train": QUESTIONS, "gen": BRACKETED[1:]}, {}, "copies its source"),
        ({"train": QUESTIONS, "gen": ["it does rest .\tdoes it rest ?"]}, {}, "line 1: the source"),
        ({"train": QUESTIONS, "gen": ["It does go . quest\tDoes it go ?"]}, {}, "letter case"),
        ({"train": [*BRACKETED, QUESTIONS[0]], "gen": QUESTIONS}, {}, "line 3: its brackets"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, sets, options, message):
    inputs = own_files(tmp_path / "own", **sets) if sets else None
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.testbed(tmp_path / "out", inputs=inputs, **options)
    assert not (tmp_path / "out").exists()
