"""Checkpoints as other tools save them, and exports as others receive them."""

import copy
import dataclasses
import json
import resource
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import logged

import syntaxjax


def rename_tensors(folder, renamed):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    assert renamed.keys() <= tensors.keys()
    tensors = {renamed.get(name, name): value for name, value in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def test_a_tied_table_may_be_saved_under_the_heads_name(causal, tmp_path):
    (folder,) = syntaxjax.export(causal, tmp_path / "model")
    rename_tensors(folder, {"transformer.wte.weight": "lm_head.weight"})
    jax.tree.map(np.testing.assert_array_equal, syntaxjax.load_model(folder).params, causal.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "model_type"),
    [
        *(("CausalLM", kind) for kind in ("gpt2", "gpt_neox", "llama")),
        *(("MaskedLM", kind) for kind in ("bert", "roberta", "distilbert", "modernbert")),
        ("Seq2SeqLM", "t5"),
    ],
)
def test_weights_that_safetensors_saves_under_one_name_load(dataset, tmp_path, head, model_type):
    import safetensors.torch
    import transformers

    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=420, pad_token_id=1, tie_word_embeddings=True, **shape
    )
    network = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    network.save_pretrained(tmp_path)
    shutil.copytree(dataset / "tokenizer", tmp_path, dirs_exist_ok=True)
    expected = syntaxjax.load_model(tmp_path).params
    safetensors.torch.save_model(network, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, syntaxjax.load_model(tmp_path).params, expected)


def test_a_config_that_turns_the_direction_round_is_refused(model, tmp_path):
    file = syntaxjax.export(model, tmp_path / "model")[0] / "config.json"
    turned = {"is_causal": not model.objective.causal}
    file.write_text(json.dumps(json.loads(file.read_text()) | turned))
    with pytest.raises(syntaxjax.UserError, match="is_causal"):
        syntaxjax.load_model(file.parent)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_an_export_keeps_every_special_token(tmp_path, name):
    from transformers import AutoTokenizer

    (folder,) = syntaxjax.export(name, tmp_path / "model")
    before, after = map(AutoTokenizer.from_pretrained, (name, folder))
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    assert set(before.all_special_tokens) == set(after.all_special_tokens)


@pytest.mark.parametrize("largest_file", [100, 40_000], ids=["tokenizer", "weights"])
def test_an_export_to_a_full_disk_leaves_nothing(masked, tmp_path, largest_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        with pytest.raises(syntaxjax.UserError, match=r"could not be written .*too large"):
            syntaxjax.export(masked, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_no_file_of_an_export_names_a_local_folder(masked, tmp_path):
    record = copy.deepcopy(masked.run.record)
    record["config"]["model"]["pretrained"] = "/home/ann/my runs/first/checkpoints/20"
    record["dataset"]["parser"] = {"name": "/home/ann/parsers/ewt", "version": "1"}
    record["components"][1]["description"] = "Tags from /home/ann/data/tags.txt, 1/2 of them."
    run = dataclasses.replace(masked.run, record=record)
    (first,) = syntaxjax.export(dataclasses.replace(masked, run=run), tmp_path / "first")
    (second,) = syntaxjax.export(first, tmp_path / "second")
    card = (first / "README.md").read_text()
    assert "`first/checkpoints/20`" in card and "Tags from tags.txt, 1/2 of them." in card
    for file in (*first.iterdir(), *second.iterdir()):
        for private in ("/home/ann", str(tmp_path.parent)):
            assert private.encode() not in file.read_bytes(), file


@pytest.mark.slow
def test_continued_pre_training_does_not_harm_pythia(public_data, tmp_path):
    text = public_data / "ud" / "en_ewt-ud-dev.conllu"
    syntaxjax.prepare(text, tmp_path / "data", tokenizer="EleutherAI/pythia-70m", workers=1)
    keys = {"data.batch_size": 4, "data.sequence_length": 64, "train.steps": 5, "eval.tokens": 500}
    config = syntaxjax.load_config("continued:causal", keys | {"data.path": tmp_path / "data"})
    syntaxjax.train(config, tmp_path / "run")
    first, last = logged(tmp_path / "run", "dev_cross_entropy")
    assert last < first
