"""What a program gets from `import syntaxjax`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
from support import SENTENCES, write

import syntaxjax
from syntaxjax.cli.flags import documented_arguments

ROOT = Path(__file__).parents[1]
FUNCTIONS = [name for name in syntaxjax.__all__ if inspect.isfunction(getattr(syntaxjax, name))]
SCRIPT = """import syntaxjax

model = syntaxjax.load_model("run")
total: float = sum(syntaxjax.score_sentences(model, ["Birds fly."]))
wrong: str = syntaxjax.score_sentences(model, ["Birds fly."])
syntaxjax.minimal_pairs(model, "blimp", limit="ten")
syntaxjax.no_such_function()
"""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_each_of_its_arguments(name):
    function = getattr(syntaxjax, name)
    documented = documented_arguments(inspect.getdoc(function))
    assert set(documented) == set(inspect.signature(function).parameters)


@pytest.mark.slow
def test_mypy_accepts_the_example_and_finds_the_mistakes_in_a_users_script(tmp_path):
    script = write(tmp_path / "script.py", SCRIPT)
    # A comment, since with other flags than those of `make lint`, mypy would not use its cache.
    strict = "# mypy: disallow-subclassing-any\n"
    example = write(tmp_path / "idea.py", strict + (ROOT / "examples" / "own_idea.py").read_text())
    arguments = sys.executable, "-m", "mypy", "--no-error-summary", script, example
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    places = re.findall(r"/((?:script|idea)\.py:\d+): error", done.stdout)
    assert places == ["script.py:5", "script.py:6", "script.py:7"], done.stdout + done.stderr


@pytest.mark.parametrize("name", ["masked", pytest.param("step", marks=pytest.mark.slow)])
def test_forward_mode_gives_the_gradient_and_hessian_vector_products(name, request):
    model = request.getfixturevalue(name)
    loss, batch = syntaxjax.loss_function(model), syntaxjax.example_batch(model, limit=4)
    random = np.random.default_rng(0)
    vector = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), model.params)

    def dot(tree):
        return sum(jax.tree.leaves(jax.tree.map(jax.numpy.vdot, tree, vector)))

    @jax.jit
    def derivatives(params):
        gradient = lambda p: jax.grad(loss)(p, batch)  # noqa: E731
        slope = jax.jvp(lambda p: loss(p, batch), (params,), (vector,))[1]
        forward = jax.jvp(gradient, (params,), (vector,))[1]
        return slope, dot(gradient(params)), forward, jax.grad(lambda p: dot(gradient(p)))(params)

    slope, expected, forward, reverse = jax.device_get(derivatives(model.params))
    assert slope == pytest.approx(expected, rel=1e-4)
    forward, reverse = (
        np.concatenate([*map(np.ravel, jax.tree.leaves(x))]) for x in (forward, reverse)
    )
    assert np.linalg.norm(forward - reverse) < 1e-4 * np.linalg.norm(reverse)


def test_the_loss_function_is_the_mean_of_the_sentences_scores(causal):
    batch = syntaxjax.example_batch(causal, SENTENCES)
    total = -sum(syntaxjax.score_sentences(causal, SENTENCES))
    loss = jax.jit(syntaxjax.loss_function(causal))(causal.params, batch)
    assert loss == pytest.approx(total / (batch["labels"] >= 0).sum(), rel=1e-5)


def test_sentences_and_pairs_come_from_memory_and_results_go_to_a_data_frame(causal, tmp_path):
    frame = pandas.DataFrame({"good": SENTENCES[:-1], "bad": SENTENCES[1:]})
    scores = syntaxjax.score_sentences(causal, SENTENCES)
    assert syntaxjax.score_sentences(causal, pandas.DataFrame({"Text": SENTENCES})) == scores
    frame.to_parquet(tmp_path / "pairs.parquet")
    for pairs in (
        frame,
        list(frame.itertuples(index=False, name=None)),
        tmp_path / "pairs.parquet",
    ):
        table = syntaxjax.score_pairs(causal, pairs)
        assert (list(table["good_score"]), list(table["bad_score"])) == (scores[:-1], scores[1:])
        assert syntaxjax.minimal_pairs(causal, pairs)["accuracy"] == table["correct"].mean()
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    expected = syntaxjax.perplexity(causal, text, counts=text)["unigram_perplexity"]
    for data in (SENTENCES, pandas.DataFrame({"text": SENTENCES})):
        assert syntaxjax.perplexity(causal, data, counts=data)["unigram_perplexity"] == expected
    with pytest.raises(syntaxjax.UserError, match="column of sentences"):
        syntaxjax.score_sentences(causal, frame)
    with pytest.raises(syntaxjax.UserError, match="Sentence 2 is nan"):
        syntaxjax.score_sentences(causal, pandas.Series(["Birds fly.", np.nan]))


def test_fine_tuning_takes_the_same_rows_from_memory_as_from_a_file(masked, tmp_path):
    frame = pandas.DataFrame({"text": SENTENCES, "label": list("abbab")})
    frame.to_csv(rows := tmp_path / "rows.csv", index=False)
    first = syntaxjax.finetune(masked, frame[:3], tmp_path / "out", dev=frame, epochs=1)
    again = syntaxjax.finetune(masked, frame[:3], tmp_path / "out", dev=rows, epochs=1)
    assert (again["data_hash"], again["score"]) == (first["data_hash"], first["score"])
