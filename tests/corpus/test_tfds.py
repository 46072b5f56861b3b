import gzip
import os
import shutil
import subprocess
import venv

import pytest
from support import SENTENCES, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.eval_data.glue import read_glue
from syntaxjax.eval_data.labelled import LabelledExample
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.text import content_hash
from syntaxjax.storage.records import read_records, write_records

# A contraction that its words do not spell, one that they do, an empty node, and a final one.
TREES = """# sent_id = a
# text = Il parle du chat, don't va au
1\tIl\til\tPRON\t_\t_\t2\tnsubj\t_\t_
2\tparle\tparler\tVERB\tV\tNumber=Sing|Person=3\t0\troot\t_\t_
3-4\tdu\t_\t_\t_\t_\t_\t_\t_\t_
3\tde\tde\tADP\t_\t_\t5\tcase\t_\t_
4\tle\tle\tDET\t_\t_\t5\tdet\t_\t_
5\tchat\tchat\tNOUN\t_\t_\t2\tobl\t_\tSpaceAfter=No
5.1\tparle\tparler\tVERB\t_\t_\t_\t_\t2:conj\t_
6\t,\t,\tPUNCT\t_\t_\t2\tpunct\t_\t_
7-8\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
7\tdo\tdo\tAUX\t_\t_\t9\taux\t_\t_
8\tn't\tnot\tPART\t_\t_\t9\tadvmod\t_\t_
9\tva\taller\tVERB\t_\t_\t2\tconj\t_\t_
10-11\tau\t_\t_\t_\t_\t_\t_\t_\t_
10\tà\tà\tADP\t_\t_\t11\tcase\t_\t_
11\tle\tle\tDET\t_\t_\t9\tobl\t_\t_

"""


def build(dataset, config, folder, generate):
    """With the catalogue's own features, from local files in place of a download."""
    import tensorflow_datasets as tfds

    builder = tfds.builder(f"{dataset}/{config}", data_dir=folder, file_format="array_record")
    builder._split_generators = lambda manager: {"train": generate(builder)}
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=offline)


def assert_reads_as_its_file(file, folder, monkeypatch):
    def sentences(source):
        return sorted(each[:2] for each in PassageReader().read(str(source)))

    build("universal_dependencies", "fr_partut", folder, lambda b: b._generate_examples(file))
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder))
    assert sentences("tfds:universal_dependencies") == sentences(file)


def test_trees_from_tfds(tmp_path, monkeypatch):
    assert_reads_as_its_file(write(tmp_path / "a.conllu", TREES), tmp_path, monkeypatch)


def test_the_content_hash_is_of_the_records(tmp_path, monkeypatch):
    for name, trees in (("first", TREES), ("changed", TREES.replace("chat", "chien"))):
        assert_reads_as_its_file(write(tmp_path / "a.conllu", trees), tmp_path / name, monkeypatch)
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    hashes = {}
    for name in ("first", "moved", "changed"):
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / name))
        hashes[name] = content_hash("tfds:universal_dependencies", "utf-8")
    assert hashes["first"] == hashes["moved"] != hashes["changed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fr_partut-ud-test", "en_ewt-ud-dev"])
def test_public_treebanks_from_tfds(public_data, name, tmp_path, monkeypatch):
    assert_reads_as_its_file(public_data / "ud" / f"{name}.conllu", tmp_path, monkeypatch)


def test_blimp_from_tfds_gives_the_pairs_of_its_files(synthetic, tmp_path, monkeypatch):
    unused = ("simple_LM_method", "one_prefix_method", "two_prefix_method", "lexically_identical")
    for number, config in enumerate(("causative", "inchoative")):
        rows = [
            {key: pair[key] for key in ("sentence_good", "sentence_bad")}
            | {"UID": config, "pair_id": index, "field": "", "linguistics_term": "verbs"}
            | dict.fromkeys(unused, True)
            for index, pair in enumerate(read_records(synthetic.pairs)[number::2])
        ]
        write_records(tmp_path / f"{config}.jsonl", rows)
        build("blimp", config, tmp_path / "tfds", lambda _, rows=rows: enumerate(rows))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    ours, files = PairFiles("tfds:blimp", limit=3), PairFiles(tmp_path / "*.jsonl", limit=3)
    assert [pair[:4] for pair in ours] == [pair[:4] for pair in files] and ours.count == 6
    with pytest.raises(syntaxjax.UserError, match="such as tfds:blimp/causative"):
        syntaxjax.prepare("tfds:blimp", tmp_path / "dataset")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A stand-in with the features and splits of TFDS's glue/sst2."""
    import tensorflow_datasets as tfds

    class Glue(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="sst2"),)

        def _info(self):
            label = tfds.features.ClassLabel(names=["negative", "positive"])
            features = tfds.features.FeaturesDict(
                {"sentence": tfds.features.Text(), "label": label}
            )
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            parts = {"train": SENTENCES[:4], "validation": SENTENCES[4:]}
            return {name: self._generate_examples(texts) for name, texts in parts.items()}

        def _generate_examples(self, texts):
            for index, text in enumerate(texts):
                yield index, {"sentence": text, "label": index % 2}

    folder = tmp_path_factory.mktemp("tfds")
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Glue(data_dir=folder, file_format="array_record").download_and_prepare(download_config=offline)
    return folder


def test_glue_from_tfds(built, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(built))
    data = read_glue("sst2", "tfds:glue")
    assert set(data.train) == {
        LabelledExample((text,), i % 2) for i, text in enumerate(SENTENCES[:4])
    }
    assert data.dev == {"dev": [LabelledExample((SENTENCES[4],), 0)]}
    with pytest.raises(syntaxjax.UserError, match=r'tfds.builder\("glue/rte"'):
        read_glue("rte", "tfds:glue")


def test_text_from_tfds(built, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(built))
    name, options = "tfds:glue/sst2", {"tokenizer": dataset, "text_field": "sentence"}
    syntaxjax.prepare(name, tmp_path, dev=f"{name}@validation", **options)
    assert {sentence.text for sentence in Dataset(tmp_path).train} == set(SENTENCES[:4])


@pytest.mark.slow
def test_the_advised_commands_build_a_dataset(public_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    name, published = "tfds:blimp/causative", public_data / "blimp" / "causative.jsonl.gz"
    with pytest.raises(syntaxjax.UserError, match="not built") as refusal:
        list(PairFiles(name))
    install, build = str(refusal.value).splitlines()[1:]

    # TFDS takes a file with the right checksum from here, in place of downloading it.
    by_hand = tmp_path / "downloads" / "manual"
    by_hand.mkdir(parents=True)
    (by_hand / "causative.jsonl").write_bytes(gzip.decompress(published.read_bytes()))
    venv.create(tmp_path / "fresh", with_pip=True)
    monkeypatch.setenv("PATH", str(tmp_path / "fresh" / "bin"), prepend=os.pathsep)
    subprocess.run(["sh", "-c", f"{install} --quiet --no-compile"], check=True)
    subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-c", build], check=True)
    shutil.rmtree(tmp_path / "fresh")

    built, original = ({pair.good for pair in PairFiles(each)} for each in (name, published))
    assert built == original and len(built) > 900
