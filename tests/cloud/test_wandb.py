"""Weights & Biases, offline."""

import shutil
import struct
import sys
from pathlib import Path

import pytest
from support import config_for, logged

import syntaxjax

pytestmark = pytest.mark.isolated

BLOCK, HEADER = 32768, 7


def offline_history(file):
    """The file is a LevelDB log of protocol buffers, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = file.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in (1, 4):  # a whole record, or the last part of one
            items, parts = Record.FromString(parts).history.item, b""
            yield {item.key or item.nested_key[0]: float(item.value_json) for item in items}
        if -at % BLOCK < HEADER:
            at += -at % BLOCK


def test_it_gets_the_whole_log_under_one_id_across_a_resumption(dataset, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run, names = tmp_path / "run", []
    for steps in (2, 4):
        shutil.rmtree(run / "wandb", ignore_errors=True)
        keys = {"wandb.project": "test", "wandb.offline": True, "train.steps": steps}
        syntaxjax.train(config_for(dataset, keys), run)
        wandb.teardown()
        (file,) = (run / "wandb").glob("offline-run-*/*.wandb")
        names.append(file.name)
    found = [(line["step"], line["loss"]) for line in offline_history(file) if "loss" in line]
    assert found == list(enumerate(logged(run), 1)) and len(found) == 4
    assert names[0] == names[1]
    uploaded = [file, *(path for path in (file.parent / "files").rglob("*") if path.is_file())]
    for folder in (dataset.parent, tmp_path, Path.cwd(), Path(sys.prefix)):
        assert [path.name for path in uploaded if bytes(folder) in path.read_bytes()] == []
