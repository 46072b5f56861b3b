"""The record of a fine-tuning's task, finetune.json."""

from collections.abc import Mapping

FINETUNING_VERSION = 1


def upgrade_finetuning(
    stored: Mapping[str, object], asked: Mapping[str, object]
) -> Mapping[str, object]:
    """The first records lack some of the inputs, which are taken to be those asked for now."""
    return {**asked, **stored}
