"""gs:// paths, through the real clients, against a storage server of our own."""

import contextlib
import functools
import json
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from fake_bucket import FakeStorage
from processes import finish, last_step, start, start_hosts, wait_for, without_times
from support import SENTENCES, config_for, logged, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.storage import folders
from syntaxjax.storage.paths import location
from syntaxjax.training.checkpoints import resumable_step

pytestmark = pytest.mark.isolated

SETTINGS = {"checkpoint.every": 2, "train.steps": 6, "checkpoint.keep_state": (2,)}


@pytest.fixture(scope="module", autouse=True)
def storage(tmp_path_factory):
    import fsspec

    server = FakeStorage()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, anonymous = f"http://{server.address}", {"token": "anon"}
    environment = {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "FSSPEC_GCS": json.dumps(anonymous),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        # Clients that look for credentials ask our server, which has none.
        "NO_GCE_CHECK": "true",
        **dict.fromkeys(
            ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), server.address
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", anonymous)
        yield server
    server.shutdown()


@pytest.fixture(scope="module")
def uploaded(synthetic):
    syntaxjax.prepare(synthetic.train, "gs://bucket/my data", dev=synthetic.dev, vocab_size=420)
    return "gs://bucket/my data"


@pytest.fixture(scope="module")
def local(dataset, tmp_path_factory):
    return syntaxjax.train(config_for(dataset, SETTINGS), tmp_path_factory.mktemp("local"))


@pytest.fixture(scope="module")
def remote(uploaded):
    return syntaxjax.train(config_for(uploaded, SETTINGS), "gs://bucket/runs/first")


def test_a_dataset_in_a_bucket_equals_one_on_disk(uploaded, dataset, synthetic):
    assert Dataset(uploaded).manifest == Dataset(dataset).manifest
    assert list(Dataset(uploaded).dev) == list(Dataset(dataset).dev)
    with pytest.raises(syntaxjax.UserError, match="another dataset"):
        syntaxjax.prepare(synthetic.dev, uploaded, tokenizer=uploaded)


def test_shards_in_a_bucket_merge(dataset, synthetic):
    shards = [f"gs://bucket/shards/{index}" for index in range(2)]
    for index, folder in enumerate(shards):
        options = {"dev": synthetic.dev, "vocab_size": 420, "shard": f"{index}/2"}
        syntaxjax.prepare(synthetic.train, folder, **options)
    assert syntaxjax.merge_shards(shards, "gs://bucket/merged") == Dataset(dataset).manifest


def test_a_run_in_a_bucket_equals_one_on_disk(remote, local, storage, tmp_path):
    assert without_times(remote.run.path) == without_times(local.run.path)
    loaded = syntaxjax.load_model("gs://bucket/runs/first")
    jax.tree.map(np.testing.assert_array_equal, loaded.params, local.params)
    names = [name.removeprefix("runs/first/") for name in storage.objects]
    assert {name.split("/")[1] for name in names if name.startswith("resume/")} == {"2", "4", "6"}
    assert sum(name.startswith("tensorboard/events") for name in names) == 1
    assert ".lock" not in names
    exported = syntaxjax.export("gs://bucket/runs/first/checkpoints/4", tmp_path)[0]
    scores = syntaxjax.score_sentences(local.run.path / "checkpoints/4", SENTENCES)
    np.testing.assert_allclose(syntaxjax.score_sentences(exported, SENTENCES), scores, rtol=1e-5)


def test_probes_track_a_run_in_a_bucket(remote, local):
    theirs, ours = (syntaxjax.track(each.run.path, "uas", limit=4) for each in (local, remote))
    assert [line["uas"] for line in ours] == [line["uas"] for line in theirs]
    assert syntaxjax.track(remote.run.path, "uas", limit=4) == ours


def test_a_branch_goes_to_and_from_a_bucket(remote, local, uploaded, tmp_path):
    for parent, child in ((local, "gs://bucket/branch"), (remote, tmp_path)):
        settings = SETTINGS | {"train.branch_from": parent.run.path / "checkpoints/2"}
        branch = syntaxjax.train(config_for(uploaded, settings), child)
        assert logged(branch.run.path) == logged(local.run.path)
        assert branch.run.steps == local.run.steps


def test_two_hosts_are_killed_and_one_goes_on(uploaded, dataset, tmp_path, monkeypatch):
    settings = {"train.steps": 40, "checkpoint.every": 5, "optimizer.learning_rate": 1e-4}
    run = location("gs://bucket/spot")
    hosts = start_hosts([run] * 2, settings | {"data.path": uploaded, "mesh.fsdp": 4})
    wait_for(lambda: last_step(run) >= 15, *hosts)
    for host in hosts:
        host.kill()
    finish(*hosts, status=None)
    assert 0 < resumable_step(run) < 40 and (run / ".lock").exists()
    resumed = start(run, settings | {"data.path": uploaded})
    syntaxjax.train(config_for(dataset, settings), tmp_path)
    finish(resumed)
    np.testing.assert_allclose(logged(run), logged(tmp_path), rtol=2e-5)
    assert syntaxjax.load_model(run).run.steps == list(range(0, 41, 5))


def test_a_second_writer_is_refused(monkeypatch):
    monkeypatch.setattr(folders, "_RENEWAL_SECONDS", 0.5)
    folder = location("gs://bucket/busy")
    with folders.exclusive(folder), pytest.raises(syntaxjax.UserError, match="Another process"):
        folders.exclusive(folder).__enter__()


@pytest.mark.parametrize(
    ("name", "message"),
    [("gs://missing/run", "cannot be listed"), ("gs://bucket/nothing", "not a run")],
)
def test_a_wrong_path_is_named(name, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.load_model(name)


def test_a_bucket_that_may_only_be_read_is_refused_before_any_work(
    uploaded, storage, synthetic, monkeypatch
):
    monkeypatch.setattr(storage, "is_read_only", True)
    design = {"arms": {"only": {"data.path": uploaded}}}
    for work in (
        lambda out: syntaxjax.train(config_for(uploaded), out),
        lambda out: syntaxjax.prepare(synthetic.train, out, vocab_size=420),
        lambda out: syntaxjax.study(design, out),
    ):
        with pytest.raises(syntaxjax.UserError, match=r"cannot be written.*storage-rw"):
            work("gs://bucket/refused")


def test_tensorflows_back_end_uploads_empty_files_too(dataset, tmp_path, monkeypatch):
    """Where TensorFlow is installed, epath opens files through it."""
    from etils.epath import backend

    plain_open = backend.fsspec_backend.open
    stand_in = mock.Mock(**{"errors.NotFoundError": FileNotFoundError})
    stand_in.io.gfile.GFile = functools.partial(LazyFile, plain_open)
    monkeypatch.setattr(type(backend.tf_backend), "tf", stand_in)
    monkeypatch.setattr(backend.fsspec_backend, "open", backend.tf_backend.open)
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))  # so the columns of words are empty
    for out in ("gs://bucket/unparsed", tmp_path / "unparsed"):
        syntaxjax.prepare(text, out, tokenizer=dataset, workers=1)
    names = {file.name for file in (tmp_path / "unparsed" / "train").iterdir()}
    assert {file.name for file in location("gs://bucket/unparsed/train").iterdir()} == names
    assert list(Dataset("gs://bucket/unparsed").train) == list(Dataset(tmp_path / "unparsed").train)


class LazyFile(contextlib.ExitStack):
    """As TensorFlow's GFile, it opens nothing until it is read or written."""

    def __init__(self, opener, *arguments):
        super().__init__()
        self._file = functools.cache(lambda: self.enter_context(opener(*arguments)))

    def __getattr__(self, name):
        return getattr(self._file(), name)
