"""Drawing one sentence."""

import io

import numpy as np
import pytest
from matplotlib.image import imread
from matplotlib.text import Text
from support import command, token_surprisals, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.corpus.readers.treebank import read_treebank

TEXT = "The dogs sleep unbelievably."


def pieces_of_words(model, text):
    """The numbers of the tokens of each word between spaces."""
    words, encode = text.split(), model.tokenizer.encode
    ends = [len(encode([" ".join(words[: n + 1])])[0].ids) for n in range(len(words))]
    return [np.arange(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def test_attention_is_the_mean_over_a_words_pieces_summed_over_the_others(model):
    (view,) = syntaxjax.look(model, TEXT, heads="1.0").models
    (by_token,) = syntaxjax.activations(model, [TEXT], attention=True)
    weights, words = by_token["attention"][1, 0, 1:, 1:], pieces_of_words(model, TEXT)
    expected = [[weights[np.ix_(u, v)].sum(axis=1).mean() for v in words] for u in words]
    assert max(map(len, words)) > 1 and list(view.attention) == ["1.0"]
    np.testing.assert_allclose(view.attention["1.0"], expected, atol=1e-6)


def test_surprisal_is_summed_over_a_words_pieces_and_shows_an_intervention(causal):
    models = [causal, syntaxjax.ablate(causal, "0.0,0.1", replace_with="zero")]
    views = syntaxjax.look(models, TEXT).models
    for model, view in zip(models, views, strict=True):
        by_token = token_surprisals(model, TEXT)
        expected = [by_token[pieces].sum() for pieces in pieces_of_words(model, TEXT)]
        np.testing.assert_allclose(view.surprisal, expected, rtol=1e-4)
    assert list(views[0].attention) == list(views[1].attention)
    assert not np.allclose(views[0].surprisal, views[1].surprisal)


def test_a_treebanks_sentence_has_its_tree_and_the_heads_with_most_weight_on_it(masked, synthetic):
    sentence = list(read_treebank(synthetic[1]))[2]
    drawn = syntaxjax.look(masked, data=synthetic[1], number=3)
    assert drawn.parents == [word.head for word in sentence.words]
    words = np.flatnonzero(drawn.parents)
    parents = np.array(drawn.parents)[words] - 1
    (every,) = syntaxjax.look(
        masked, sentence.text, data=synthetic[1], heads="0.0,0.1,1.0,1.1"
    ).models
    on_arcs = {
        head: max(weights[words, parents].sum(), weights[parents, words].sum())
        for head, weights in every.attention.items()
    }
    assert list(drawn.models[0].attention) == sorted(on_arcs, key=on_arcs.get, reverse=True)[:3]

    (axes, *_) = (axes for axes in drawn.figure.axes if axes.get_title("left").startswith("Head"))
    (squares,) = (line for line in axes.lines if line.get_marker() == "s")
    assert squares.get_xydata().tolist() == np.column_stack([parents, words]).tolist()
    cells = axes.collections[0].get_array()
    np.testing.assert_allclose(cells[:, :-1], next(iter(drawn.models[0].attention.values())))
    np.testing.assert_allclose(cells.sum(axis=1), 1, atol=1e-6)


def test_words_stay_text_and_the_figure_shows_itself(causal):
    drawn = syntaxjax.look(causal, "$\\x{$ мир a\ab", heads="0.0")
    assert imread(io.BytesIO(drawn._repr_png_())).std() > 0
    texts = {text.get_text() for text in drawn.figure.findobj(Text)}
    assert {"$\\x{$", "мир", "a\\x07b"} <= texts


def test_the_command_saves_a_figure_of_models_side_by_side(masked, tmp_path, capsys):
    trees = write(tmp_path / "trees.mrg", "(S (NP (DT The) (NNS dogs)) (VP (VBP sleep)))")
    flags = "look", "--model", masked.run.path, "--data", trees, "--heads", "1.1"
    ablation = "--ablate", "0.0", "--ablate_with", "zero"
    result = command(capsys, *flags, *ablation, "--figure", tmp_path / "both.pdf")
    assert result["words"] == ["The", "dogs", "sleep"]
    assert ["zero" in view["model"] for view in result["models"]] == [False, True]
    assert (tmp_path / "both.pdf").read_bytes().startswith(b"%PDF")
    assert main([*map(str, flags), f"--figure={tmp_path / 'one.PNG'}"]) == 0
    assert f"{result['models'][0]['surprisal'][1]:.4f}" in capsys.readouterr().out
    assert (tmp_path / "one.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": "0.2"}, "no head 2 in layer 0"),
        ({"heads": "2.0"}, "no layer 2"),
        ({"heads": [(0, head) for head in range(17)]}, "17 maps"),
        ({"text": " "}, "must be one sentence"),
        ({"text": "a " * 101}, "101 words"),
        ({"text": "zq " * 40}, "tokens for .* trained on"),
        ({"number": 2}, "picks a sentence of --data"),
        ({"data": ["Birds fly."]}, "no sentence 1 with the text"),
        ({"figure": "figure.txt"}, "ends in .png or .pdf"),
    ],
)
def test_a_mistake_is_named(masked, options, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.look(masked, **{"text": TEXT} | options)
