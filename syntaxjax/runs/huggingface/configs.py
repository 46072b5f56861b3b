"""A Hugging Face model's config.json, and the family that reads it."""

from pathlib import Path

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.models.stock import SECTION, Stock, StockConfig
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.storage import hub
from syntaxjax.storage.records import read_json, write_json


def read_config(name: str) -> StockConfig:
    file = hub.find_file(name, "config.json")
    if file is None:
        raise UserError(f"{name} is not a run or a Hugging Face model: it has no config.json.")
    values = {key: value for key, value in read_json(file).items() if value is not None}
    return StockConfig(name, values)


def read_architecture(config: StockConfig, catalogue: Catalogue) -> tuple[Family, Architecture]:
    readers = {kind: family for family in catalogue.all(Family) for kind in family.model_types}
    model_type = config.values.get("model_type")
    if model_type not in readers:
        raise UserError(
            f"{config.name} has the architecture {model_type!r}, which is not supported. These "
            f"are: {', '.join(readers)}."
        )
    config.require(
        add_cross_attention=False, pruned_heads={}, quantization_config=None, auto_map=None
    )
    family = readers[model_type]()
    return family, family.from_stock(config)


def read_objective(
    config: StockConfig, family: Family, catalogue: Catalogue
) -> tuple[BaseObjective, str]:
    """The model's objective, and the kind of class that holds its weights."""
    of_class = catalogue.find(BaseObjective, family.objective_of(config))()
    if recorded := config.values.get(SECTION, {}).get("objective"):
        objective = catalogue.find(BaseObjective, recorded["name"]).from_config(recorded["config"])
        return objective, of_class.stock_head
    return of_class, of_class.stock_head


def with_objective(stock: Stock, objective: BaseObjective) -> Stock:
    """Records the objective in the config.json of a model that its class would misread."""
    values = {field.key: getattr(objective, name) for name, field in objective.fields().items()}
    ours = {"objective": {"name": objective.name, "config": values}}
    return stock._replace(config=stock.config | {SECTION: ours})


def stock_of(family: Family, architecture: Architecture, head: str) -> Stock:
    stock = family.to_stock(architecture, head)
    if stock is None:
        raise UserError(
            f"No transformers class holds a {family.name} model with this head"
            f"{f' ({head})' if head else ''}, so it cannot be exported."
        )
    return stock


def write_config(folder: Path, stock: Stock, tokenizer: Tokenizer) -> None:
    roles = {"bos_token_id": "start", "eos_token_id": "end", "pad_token_id": "pad"}
    roles |= stock.token_keys
    ids = {key: tokenizer.special(r) if tokenizer.has(r) else None for key, r in roles.items()}
    config = {"architectures": [stock.class_name], **ids, **stock.config, "dtype": "float32"}
    write_json(folder / "config.json", config)
