"""Pre-training, with the probes that the config asks for."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.components.catalogue import Catalogue
from syntaxjax.components.user_code import code_as_loaded, explained
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.losses.function import ExtraLoss
from syntaxjax.probes.measurement import Measurement
from syntaxjax.probes.tracking import ProbeData, tracked_measurements
from syntaxjax.runs.config import completed
from syntaxjax.runs.models import Model
from syntaxjax.runs.pretraining.pretrain import pretrain
from syntaxjax.runs.pretraining.validation import validate
from syntaxjax.storage.paths import PathLike


def train(config: ConfigDict, workdir: PathLike, *, extra_loss: ExtraLoss | None = None) -> Model:
    """Trains in `workdir`, and returns the last model. Calling it again resumes.

    Args:
        config: From `load_config`. It is checked before anything compiles, and is not changed.
        workdir: A new folder, or this run's own.
        extra_loss: `(params, batch, outputs, step) -> {name: LossTerm}`, added to the loss
            inside the jitted update, and logged under those names. A `WeightedLoss` can do more.
    """
    config = completed(config)
    with code_as_loaded(), explained():
        validate(config)
        measurements = measurements_in_training(config)

        def look(model: Model) -> Iterator[dict[str, Any]]:
            return (measurement(model) for measurement in measurements)

        return pretrain(config, workdir, extra_loss, look if measurements else None)


def measurements_in_training(config: ConfigDict) -> list[Measurement]:
    keys = config.probes
    if not keys.names:
        return []
    data = ProbeData(
        pairs=keys.pairs or None,
        treebank=keys.treebank or None,
        text=keys.text or None,
        counts=keys.counts or None,
        order=keys.pairs_order or None,
        columns=keys.pairs_columns.split(",") if keys.pairs_columns else (),
        files=keys.files,
    )
    limits = keys.limit or None, keys.pairs_limit or keys.limit or None
    dataset, is_pretrained = Dataset(config.data.path), bool(config.model.pretrained)
    catalogue = Catalogue(config.components)
    return tracked_measurements(keys.names, catalogue, data, limits, dataset, is_pretrained)
