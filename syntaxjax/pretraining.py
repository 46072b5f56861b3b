"""`train`: pre-training, with the probes that the config asks for."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.evaluation.measurement import probes_in_training
from syntaxjax.losses.function import ExtraLoss, FunctionLoss
from syntaxjax.runs.loading import Model
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.stacking import PlannedRun, pretrain_stacked
from syntaxjax.runs.train import pretrain
from syntaxjax.runs.validation import validate
from syntaxjax.storage.paths import PathLike
from syntaxjax.training import hosts
from syntaxjax.training.mesh import first_devices


def train(config: ConfigDict, workdir: PathLike, *, extra_loss: ExtraLoss | None = None) -> Model:
    """Trains in `workdir`, and returns the last model. Calling it again resumes.

    Args:
        config: From `load_config`. It is checked before anything compiles, and is not changed.
        workdir: A new folder or `gs://` path, or this run's own.
        extra_loss: `(params, batch, outputs, step) -> {name: LossTerm}`, added to the loss
            inside the jitted update, and logged under those names. A `WeightedLoss` can do more.
    """
    with code_as_loaded(), explained():
        checked = validate(config)
        probes = probes_in_training(checked)
        with hosts.together():
            setup = set_up_run(checked, [FunctionLoss(extra_loss)] if extra_loss else [], workdir)
        return pretrain(setup, workdir, probes)


def train_stacked(
    configs: Sequence[ConfigDict], workdirs: Sequence[PathLike]
) -> list[Exception | None]:
    """As `train` does for each, but runs whose programs are equal train at once.

    The first config's `train.devices` split the runs. Returns what stopped each run, if anything.
    """
    with code_as_loaded(), explained():
        checked = list(map(validate, configs))
        planned = [
            PlannedRun(config, workdir, probes_in_training(config))
            for config, workdir in zip(checked, workdirs, strict=True)
        ]
        return pretrain_stacked(planned, first_devices(checked[0].train.devices))
