"""What a T5 config means: its architecture, its examples and its alternate task."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.runs import settings
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.seq2seq.examples import ExampleMaker, TreeExample
from syntaxjax.seq2seq.rules import OPERATION_NAMES, RuleSpace
from syntaxjax.seq2seq.sources import DenoisingSource, Source, TreeSource
from syntaxjax.seq2seq.task import EMBEDDINGS, Seq2SeqTask
from syntaxjax.training.language_task import ExtraLoss
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.program import Turn

log = logging.getLogger(__name__)

_AVERAGED_PREFIXES = 512
_MOST_WITHOUT_LEMMAS = 0.05


def step_setup(
    config: ConfigDict,
    dataset: Dataset,
    pretrained: Architecture | None,
    mesh: Mesh,
    extra_loss: ExtraLoss | None,
) -> settings.Setup:
    step, data, tokenizer = config.step, config.data, dataset.tokenizer.for_t5()
    architecture = _architecture(config, dataset, tokenizer, pretrained, mesh)
    frozen = EMBEDDINGS if step.freeze_embeddings else ()
    task_of = functools.partial(
        Seq2SeqTask,
        architecture,
        devices=mesh.row_shards,
        in_one_pass=mesh.platform != "cpu",
        accumulate=config.train.accumulate,
        frozen=frozen,
    )
    facts: dict[str, Any] = {"trained_length": architecture.max_positions}
    facts["step"] = {"frozen_embeddings": step.freeze_embeddings}

    def trees(objective: str, batch_size: int) -> TreeSource:
        source = tree_source(config, dataset, tokenizer, architecture, objective, batch_size)
        _check_examples(source, dataset)
        return source

    def windows(batch_size: int, first_sentence: int) -> DenoisingSource:
        text = dataset
        if step.denoising_path:
            text, first_sentence = Dataset(step.denoising_path), 0
            if text.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
                raise UserError(f"{text.path} has another tokenizer than {dataset.path}.")
            facts["denoising_fingerprint"] = text.manifest["fingerprint"]
        length = step.denoising_length
        return DenoisingSource(text, tokenizer, length, batch_size, config.seed, first_sentence)

    main: Source
    other: Source | None = None
    if step.objective == "denoise":
        main = denoising = windows(data.batch_size, 0)
        held_out = denoising.held_out(config.eval.tokens)
    else:
        main = source = trees(step.objective, data.batch_size)
        held_out = [each.example for each in source.splits["dev"]]
        facts["examples"] = source.counts | {
            "training_sentences": len(source.sentences),
            "held_out": {name: len(split) for name, split in source.splits.items()},
            "dropped_shares": source.dropped_shares,
        }
        if step.objective == "transform":
            facts["step"] |= _rule_facts(source.maker, source.splits["dev"])
        if step.alternate == "denoise":
            other = windows(step.alternate_batch_size, source.sentences[0])
        elif step.alternate == "parse":
            other = source.with_objective("parse", step.alternate_batch_size)

    task = task_of(main, extra_loss=extra_loss)
    alternate = task_of(other) if other else None
    return settings.Setup(
        architecture,
        tokenizer,
        task,
        task.layout.parts,
        facts,
        (lambda: task.layout.filled_parts(held_out, architecture.padding_id)) if held_out else None,
        Turn(alternate, alternate.layout.parts) if alternate else None,
    )


def tree_source(
    config: Mapping[str, Any],
    dataset: Dataset,
    tokenizer: Tokenizer,
    architecture: T5Architecture,
    objective: str,
    batch_size: int,
) -> TreeSource:
    step, data = config["step"], config["data"]
    space = RuleSpace(architecture.relations, step["max_rules"], step["pad_prefix"])
    maker = ExampleMaker(
        tokenizer, space, objective, data["sequence_length"], data["target_length"]
    )
    return TreeSource(dataset, maker, batch_size, config["seed"], step["held_out_examples"])


def _architecture(
    config: ConfigDict,
    dataset: Dataset,
    tokenizer: Tokenizer,
    shape: Architecture | None,
    mesh: Mesh,
) -> T5Architecture:
    model = config.model
    if not isinstance(shape, T5Architecture):
        shape = T5Architecture(
            **{key: model[key] for key in settings.SHAPE_KEYS},
            decoder_layers=model.decoder_layers or model.layers,
            head_width=model.width // model.heads,
            gated=model.gated,
            activation="gelu_new" if model.gated else "relu",
            scale_output=model.tie_embeddings,
            vocab_size=tokenizer.size,
            padding_id=tokenizer.padding_id,
            end_id=tokenizer.special("end"),
        )
    model.decoder_layers, model.gated = shape.decoder_layers, shape.gated
    relations: tuple[str, ...] = ()
    if config.step.objective == "transform":
        found = sorted(filter(None, dataset.manifest["relations"]))
        relations = shape.relations or tuple(found)
        if new := [name for name in found if name not in relations]:
            raise UserError(f"{model.pretrained} has no rules for the relation {new[0]}.")
    shape = dataclasses.replace(shape, relations=relations, tuned_prefix=0)
    return settings.as_configured(config, shape, mesh)


def _check_examples(source: TreeSource, dataset: Dataset) -> None:
    shares = source.dropped_shares
    if shares.get("no_lemma", 0) > _MOST_WITHOUT_LEMMAS:
        raise UserError(f"Two of STEP's operations need lemmas, and {dataset.path} lacks them.")
    lost = ", ".join(f"{share:.1%} {cause.replace('_', ' ')}" for cause, share in shares.items())
    if not source.sample():
        raise UserError(
            f"{dataset.path} gives no example ({lost}). Raise data.sequence_length or "
            "data.target_length."
        )
    log.info(
        "%d training sentences; %d have no tree and %d too many words. Examples dropped: %s.",
        *(len(source.sentences), *source.counts.values(), lost or "none in a sample"),
    )
    if dataset.manifest["tree_schemes"] != ["UD"]:
        log.warning(
            "STEP was designed for UD trees, and these are %s. `syntaxjax parser` trains a UD "
            "parser for `prepare`.",
            " and ".join(dataset.manifest["tree_schemes"]),
        )


def _rule_facts(maker: ExampleMaker, dev: list[TreeExample]) -> dict[str, Any]:
    """With how often each relation and operation is in each slot, for the mean rule vectors."""
    space, padded = maker.space, dataclasses.replace(maker.space, padded=True)
    relations = np.zeros((space.max_rules, len(space.relations) + 1), int)
    operations = np.zeros((space.max_rules, len(OPERATION_NAMES)), int)
    for index in np.random.default_rng(0).permutation(len(dev))[:_AVERAGED_PREFIXES]:
        ids = np.divmod(padded.prefix(dev[index].rules), len(OPERATION_NAMES))
        for counts, chosen in zip((relations, operations), ids, strict=True):
            counts[np.arange(space.max_rules), chosen] += 1
    return {
        "max_rules": space.max_rules,
        "pad_prefix": space.padded,
        "max_source": maker.max_source,
        "max_target": maker.max_target,
        "slot_relations": relations,
        "slot_operations": operations,
    }
