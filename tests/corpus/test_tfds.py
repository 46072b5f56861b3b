import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.labelled import Example, read_glue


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
    assert set(data.train) == {Example((text,), i % 2) for i, text in enumerate(SENTENCES[:4])}
    assert data.dev == {"dev": [Example((SENTENCES[4],), 0)]}
    with pytest.raises(syntaxjax.UserError, match="tfds build glue/rte"):
        read_glue("rte", "tfds:glue")


def test_text_from_tfds(built, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(built))
    name, options = "tfds:glue/sst2", {"tokenizer": dataset, "text_field": "sentence"}
    syntaxjax.prepare(name, tmp_path, dev=f"{name}@validation", **options)
    assert {sentence.text for sentence in Dataset(tmp_path).train} == set(SENTENCES[:4])
