"""A model is only ever used with its own tokenizer, and with that tokenizer's framing."""

import json
import shutil
from pathlib import Path

import jax
import pytest
import tokenizers
from support import SENTENCES, config_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.inference.text import frame
from syntaxjax.runs.setup import set_up, set_up_run
from syntaxjax.runs.validation import validate

STORED = Path(__file__).parents[1] / "stored"


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def swap_two_tokens(folder):
    """The size stays, so nothing else would notice."""

    def swap(state):
        vocabulary = state["model"]["vocab"]
        first, second = list(vocabulary)[270:272]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]

    edit_json(folder / "tokenizer.json", swap)


def set_frame(folder, template):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    specials = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=specials
    )
    backend.save(str(folder / "tokenizer.json"))


def test_a_run_refuses_another_tokenizer(masked, dataset, tmp_path):
    run = shutil.copytree(masked.run.path, tmp_path / "run")
    swap_two_tokens(run / "tokenizer")
    longer = syntaxjax.load_config("mlm:tiny", masked.run.values | {"train.steps": 61})
    for use in (syntaxjax.load_model, lambda run: syntaxjax.train(longer, run)):
        with pytest.raises(syntaxjax.UserError, match="not the tokenizer that run was made with"):
            use(run)
    assert not (run / "checkpoints" / "61").exists()


def test_a_run_refuses_other_special_tokens(causal, tmp_path):
    run = shutil.copytree(causal.run.path, tmp_path / "run")
    edit_json(run / "tokenizer/tokenizer_config.json", lambda keys: keys.update(bos_token="</s>"))
    with pytest.raises(syntaxjax.UserError, match="not the tokenizer"):
        syntaxjax.load_model(run)


def test_an_older_run_is_checked_against_its_dataset(tmp_path):
    run = shutil.copytree(STORED / "v1" / "run", tmp_path / "run")
    moved = {"path": str(STORED / "v1" / "dataset")}
    edit_json(run / "run.json", lambda record: record["config"]["data"].update(moved))
    syntaxjax.load_model(run)
    swap_two_tokens(run / "tokenizer")
    with pytest.raises(syntaxjax.UserError, match="not the tokenizer"):
        syntaxjax.load_model(run)


def test_a_dataset_refuses_another_tokenizer(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "dataset")
    swap_two_tokens(copy / "tokenizer")
    with pytest.raises(syntaxjax.UserError, match="not the tokenizer"):
        syntaxjax.train(config_for(copy), tmp_path / "run")


def test_an_export_refuses_another_tokenizer(causal, tmp_path):
    (folder,) = syntaxjax.export(causal, tmp_path / "model")
    swap_two_tokens(folder)
    with pytest.raises(syntaxjax.UserError, match="not the one that the model was exported with"):
        syntaxjax.load_model(folder)
    edit_json(folder / "config.json", lambda config: config["syntaxjax"].pop("tokenizer"))
    syntaxjax.load_model(folder)


def first_segment(setup):
    batch = next(iter(setup.tasks.held_out()))
    tokens = batch["tokens"][0].copy()
    is_chosen = batch["labels"][0] >= 0
    tokens[batch["scored"][0][is_chosen]] = batch["labels"][0][is_chosen]
    return [setup.tokenizer.piece(token) for token in tokens[batch["segments"][0] == 1]]


def outline(pieces):
    """With `$A` for each stretch of text."""
    marks = [piece if piece in ("<s>", "</s>") else "$A" for piece in pieces]
    return " ".join(m for n, m in enumerate(marks) if m != "$A" or marks[n - 1 : n] != ["$A"])


@pytest.mark.parametrize("template", ["$A", "<s> $A", "</s> <s> $A </s> </s>"])
def test_continued_training_frames_text_as_the_model_does(masked, dataset, tmp_path, template):
    (folder,) = syntaxjax.export(masked, tmp_path / "model")
    set_frame(folder, template)
    config = config_for(dataset, {"model.pretrained": folder, "train.steps": 1}, "continued:masked")
    assert outline(first_segment(set_up_run(validate(config)))) == template


def test_a_continued_run_keeps_its_framing_in_probes_and_exports(masked, dataset, tmp_path):
    (folder,) = syntaxjax.export(masked, tmp_path / "model")
    set_frame(folder, "$A")
    syntaxjax.train(config_for(dataset, {"model.pretrained": folder}), tmp_path / "run")
    (exported,) = syntaxjax.export(tmp_path / "run", tmp_path / "exported")
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    for model in map(syntaxjax.load_model, (tmp_path / "run", exported)):
        assert frame(model, [7], [0]).tokens.tolist() == [7]
        with pytest.raises(syntaxjax.UserError, match="no start token"):
            syntaxjax.cka(model, text, other=model, pooling="cls")
    card = (exported / "README.md").read_text()
    assert "Continued from `model`" in card and str(tmp_path) not in card


def test_training_from_scratch_gives_a_bare_tokenizer_a_frame(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "dataset")
    set_frame(copy / "tokenizer", "$A")
    setup = set_up(validate(config_for(copy)), Dataset(copy), jax.devices()[:1])
    assert outline(first_segment(setup)) == "<s> $A </s>"
    for_fine_tuning = setup.tokenizer.encode_framed(SENTENCES[:1])[0]
    assert outline(for_fine_tuning.tokens) == "<s> $A </s>"
