"""Input past the stated limits, and models that cannot or must not be loaded."""

import gzip
import http.server
import os
import subprocess
import sys
import threading
import tracemalloc

import pytest
from support import write

import syntaxjax
from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, text_sources
from syntaxjax.storage import hub


def test_an_endless_line_is_refused_without_being_held(tmp_path):
    with gzip.open(tmp_path / "line.txt.gz", "wb", compresslevel=1) as file:
        for _ in range(400):
            file.write(b"a" * 1_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(syntaxjax.UserError, match=r"line 1.*50,000,000"):
            list(files.read_lines(tmp_path / "line.txt.gz", "utf-8"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * files.MAX_LINE_CHARACTERS


def test_a_sentence_of_too_many_tokens_is_refused(dataset, synthetic, tmp_path):
    trees = write(tmp_path / "long.conllu", f"1\t{'🙂' * 9000}\t_\tX\t_\t_\t0\troot\t_\t_\n")
    with pytest.raises(syntaxjax.UserError, match=r"32,?767"):
        syntaxjax.prepare(trees, tmp_path / "out", dev=synthetic[1], tokenizer=dataset, workers=1)


def test_pickled_weights_are_not_loaded(masked, tmp_path):
    (folder,) = syntaxjax.export(masked, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(syntaxjax.UserError, match="safetensors"):
        syntaxjax.load_model(folder)


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


@pytest.mark.slow
@pytest.mark.parametrize(("offline", "message"), [("0", "HTTP 404"), ("1", "no connection")])
def test_a_wrong_name_and_a_missing_network_are_told_apart(tmp_path, offline, message):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        settings |= {"HF_HUB_OFFLINE": offline, "HF_HOME": str(tmp_path)}
        arguments = sys.executable, "-m", "syntaxjax", "eval", "weight_norm", "--model", "a/typo"
        done = subprocess.run(arguments, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert message in done.stderr.splitlines()[-1]


def test_a_cached_model_opens_offline_without_its_optional_files(masked, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--lab--model", "0" * 40
    write(repository / "refs" / "main", commit)
    (folder,) = syntaxjax.export(masked, repository / "snapshots" / commit)
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(syntaxjax.UserError, match="once with a connection"):
        syntaxjax.load_model("lab/model")

    find_file = hub.find_file

    def as_when_online(name, file):
        if not (folder / file).exists():
            write(repository / ".no_exist" / commit / file, "")
        return find_file(name, file)

    monkeypatch.setattr(hub, "find_file", as_when_online)
    scores = [syntaxjax.score_sentences(name, ["Birds fly."]) for name in ("lab/model", folder)]
    assert scores[0] == scores[1]


@pytest.mark.slow
@pytest.mark.parametrize(("part", "words"), [("train", 7_905_756), ("dev", 398_864)])
def test_the_public_corpus_loads_whole(public_data, part, words):
    reader, sources = PassageReader("utf-8"), text_sources(public_data / "corpus" / part)
    assert sum(len(each.text.split()) for name in sources for each in reader.read(name)) == words
