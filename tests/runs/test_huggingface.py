"""Export and import without PyTorch."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import BOTH_LOSSES, SENTENCES, config_for, logged

import syntaxjax
from syntaxjax.models.families.roberta import Roberta


@pytest.fixture
def exported(masked, tmp_path):
    return syntaxjax.export(masked, tmp_path / "model")[0]


def test_export_then_import_keeps_weights_and_scores(model, tmp_path):
    (folder,) = syntaxjax.export(model, tmp_path / "model")
    imported = syntaxjax.load_model(folder)
    jax.tree.map(np.testing.assert_array_equal, imported.params, model.params)
    scores = [syntaxjax.score_sentences(each, SENTENCES[:2]) for each in (imported, model)]
    assert scores[0] == scores[1]


def test_a_series_has_a_card_for_each_step(masked, tmp_path):
    folders = syntaxjax.export(masked, tmp_path / "series", all_checkpoints=True)
    assert [folder.name for folder in folders] == ["step_0", "step_20", "step_40", "step_60"]
    card = (folders[1] / "README.md").read_text()
    for fact in ("Words seen", "in 20 steps", "synthetic", "Masked language modelling"):
        assert fact in card


def test_a_series_is_completed_by_its_own_run_alone(masked, dataset, tmp_path):
    series = tmp_path / "series"
    first, second, *_ = syntaxjax.export(masked, series, all_checkpoints=True)
    (first / "README.md").write_text("edited")
    shutil.rmtree(second)
    syntaxjax.export(masked, series, all_checkpoints=True)
    assert (first / "README.md").read_text() == "edited" and second.is_dir()
    other = syntaxjax.train(config_for(dataset, {"seed": 1, "train.steps": 1}), tmp_path / "other")
    with pytest.raises(syntaxjax.UserError, match="other weights"):
        syntaxjax.export(other, series, all_checkpoints=True)


def test_sharded_weights_load(masked, exported):
    tensors = safetensors.numpy.load_file(exported / "model.safetensors")
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        part = {name: value for name, value in tensors.items() if shard_of[name] == shard}
        safetensors.numpy.save_file(part, exported / shard)
    (exported / "model.safetensors").unlink()
    (exported / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    jax.tree.map(
        np.testing.assert_array_equal, syntaxjax.load_model(exported).params, masked.params
    )


def test_a_missing_weight_is_named(exported):
    tensors = safetensors.numpy.load_file(exported / "model.safetensors")
    del tensors["lm_head.dense.weight"]
    safetensors.numpy.save_file(tensors, exported / "model.safetensors")
    with pytest.raises(syntaxjax.UserError, match=r"lm_head\.dense\.weight"):
        syntaxjax.load_model(exported)


def test_a_weight_that_a_family_leaves_out_is_named(exported, monkeypatch):
    monkeypatch.setattr(Roberta, "head_layers", {"dense": "head_dense"})
    with pytest.raises(syntaxjax.UserError, match="no tensor for head_norm"):
        syntaxjax.load_model(exported)


@pytest.mark.parametrize(
    "change",
    [{"model_type": "mamba"}, {"position_embedding_type": "relative_key"}, {"hidden_act": "mish"}],
)
def test_an_unsupported_architecture_is_named(exported, change):
    config = exported / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(syntaxjax.UserError, match=next(iter(change.values()))):
        syntaxjax.load_model(exported)


def test_pre_training_continues_from_an_imported_model(masked, exported, dataset, tmp_path):
    settings = BOTH_LOSSES | {"model.pretrained": exported}
    syntaxjax.train(config_for(dataset, settings), tmp_path / "run")
    first = logged(tmp_path / "run", "dev_cross_entropy")[0]
    assert first == pytest.approx(logged(masked.run.path, "dev_cross_entropy")[-1], rel=1e-5)
    with pytest.raises(syntaxjax.UserError, match="--counts"):
        syntaxjax.frequency_direction(tmp_path / "run")


def test_export_leaves_a_used_folder_alone(masked, exported):
    with pytest.raises(syntaxjax.UserError, match="not empty"):
        syntaxjax.export(masked, exported)


def test_a_dataset_with_another_tokenizer_is_refused(exported, synthetic, tmp_path):
    syntaxjax.prepare(synthetic[1], tmp_path / "other", vocab_size=420)
    with pytest.raises(syntaxjax.UserError, match="another tokenizer"):
        syntaxjax.train(
            config_for(tmp_path / "other", {"model.pretrained": exported}), tmp_path / "r"
        )
