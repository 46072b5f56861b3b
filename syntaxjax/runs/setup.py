"""From a config to its components, and from those to the program that the trainer runs."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.loading import flat_config, override
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import REPLACED, permuted_by_frequency
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.base import Loss, LossContext
from syntaxjax.losses.combined import Losses
from syntaxjax.losses.function import ExtraLoss
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective, Materials, Setup
from syntaxjax.runs import budget, settings
from syntaxjax.runs.components import Components
from syntaxjax.runs.validation import check_against_length
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.program import Program

log = logging.getLogger(__name__)


class Assembly(NamedTuple):
    components: Components
    architecture: Architecture
    tokenizer: Tokenizer
    setup: Setup
    program: Program


def assemble(
    config: ConfigDict,
    dataset: Dataset,
    mesh: Mesh,
    shape: Architecture | None = None,
    extra_loss: ExtraLoss | None = None,
) -> Assembly:
    """`shape` is a pretrained model's. A budget in the config sets its `train.steps`."""
    components = Components.of(flat_config(config), extra_loss)
    objective = components.objective
    materials = Materials(config, dataset, objective.tokenizer(dataset.tokenizer), mesh)
    shape = shape or components.family.architecture(settings.new_shape(config, materials.tokenizer))
    for name, each in components.family.fields().items():
        if hasattr(shape, name) and (each.key.startswith("model.") or config.model.pretrained):
            override(config, {each.key: getattr(shape, name)})  # the record gets them as built
    architecture = settings.as_configured(config, objective.adapt(shape, materials), mesh)

    # The first of a dataset's tags, and of its relations, stands for none.
    tags, relations = (tuple(dataset.manifest[name][1:]) for name in ("tags", "relations"))
    pos_counts = dataset.pos_counts
    if "tags" in REPLACED[config.data.false_syntax]:
        pos_counts = permuted_by_frequency(pos_counts, config.seed)
    losses = Losses(components.losses, LossContext(architecture, tags, relations, pos_counts))
    if extra_loss is None:  # a plain function does not say what it reads
        _require_false_syntax_is_read(config.data.false_syntax, components.losses)
    for loss in components.losses:
        _require_annotation(loss, objective, dataset)
    setup = objective.set_up(architecture, losses, materials)
    if config.train.words or config.train.epochs:
        config.train.steps = budget.budgeted_steps(config, setup.turns[0].task)
        log.info(
            "The budget in train.words and train.epochs sets train.steps to %d.", config.train.steps
        )
        check_against_length(config)
    schedule = functools.partial(losses.schedule, config.train.steps)
    program = Program(setup.turns, settings.optimizer_of(config), config.seed, mesh, schedule)
    return Assembly(components, architecture, materials.tokenizer, setup, program)


def adopt_shape(config: ConfigDict, pretrained: Architecture, objective: str) -> None:
    """`objective` is what the pretrained model was trained with."""
    if not config.objective:
        if objective != Components.of(flat_config(config)).objective.name:
            raise UserError(
                f"{config.model.pretrained} is not of this config's kind. Use "
                f"--config={objective}:base."
            )
        family = Catalogue(config.components).find(Family, pretrained.family, "model.family")
        config.objective = "" if family.objective == objective else objective
    elif Catalogue(config.components).find(Family, pretrained.family).has_decoder != (
        Components.of(flat_config(config)).objective.writes_text
    ):
        raise UserError(f"{config.model.pretrained} cannot be trained with {config.objective}.")
    for key in settings.SHAPE_KEYS:
        config.model[key] = getattr(pretrained, key)


def _require_false_syntax_is_read(kind: str, losses: Sequence[Loss]) -> None:
    """Or a control would be its arm over again, and would seem to show that syntax does nothing."""
    needs = {name for loss in losses for name in loss.needs()}
    if kind != "none" and not needs & REPLACED[kind]:
        read = " and ".join(sorted(needs)) or "no annotation"
        raise UserError(
            f"data.false_syntax={kind} would change nothing: this run's losses read {read}. "
            + ("Set it to random." if needs else "Turn on a loss that reads tags or trees.")
        )


def _require_annotation(loss: Loss, objective: BaseObjective, dataset: Dataset) -> None:
    needs, counts = set(loss.needs()), dataset.train.counts
    if needs and not objective.has_annotation:
        raise UserError(
            f"The loss {loss.name} needs the words' annotation, which masked and causal models "
            f"have, and the objective {objective.name} does not."
        )
    coverage = {}
    if "tags" in needs:
        coverage["POS tags"] = counts["tagged_tokens"] / max(1, counts["tokens"]), "tokens"
    if needs - {"tags"}:
        with_trees = counts["sentences_with_trees"] if counts["arcs"] else 0
        coverage["trees"] = with_trees / counts["sentences"], "sentences"
    for annotation, (share, unit) in coverage.items():
        if not share:
            raise UserError(
                f"The loss {loss.name} needs {annotation}, and {dataset.path} has none. Prepare it "
                "with --parser en_core_web_sm, or from CoNLL-U."
            )
        if share < 1:
            log.info("%.1f%% of the %s have %s, for %s.", 100 * share, unit, annotation, loss.name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For a run that is only being tried: what is said of it would be taken for the real one's."""
    package = logging.getLogger("syntaxjax")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
