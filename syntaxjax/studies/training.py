"""Pre-training, with the probes that the config asks for."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.probes.tracking import tracked_probes
from syntaxjax.runs.config import flat_config, override
from syntaxjax.runs.defaults import default_config
from syntaxjax.runs.models import Model
from syntaxjax.runs.pretrain import pretrain
from syntaxjax.runs.validation import validate
from syntaxjax.storage import PathLike
from syntaxjax.training.language_task import ExtraLoss


def train(config: ConfigDict, workdir: PathLike, *, extra_loss: ExtraLoss | None = None) -> Model:
    """Trains in `workdir`, and returns the last model. Calling it again resumes.

    Args:
        config: From `load_config`. It is checked before anything compiles, and is not changed.
        workdir: A new folder, or this run's own.
        extra_loss: `(params, batch, outputs, step) -> {name: LossTerm}`, added to the loss
            inside the jitted update, and logged under those names.
    """
    config = override(default_config(), flat_config(config))
    validate(config)
    settings = config.probes
    if not settings.names:
        return pretrain(config, workdir, extra_loss)
    data = {kind: settings[kind] for kind in ("pairs", "treebank", "text", "counts")}
    probes = tracked_probes(
        settings.names,
        data,
        settings.limit or None,
        Dataset(config.data.path),
        bool(config.model.pretrained),
        pairs_limit=settings.pairs_limit,
    )

    def look(model: Model) -> Iterator[dict[str, Any]]:
        return (probe(model) for probe in probes)

    return pretrain(config, workdir, extra_loss, look)
