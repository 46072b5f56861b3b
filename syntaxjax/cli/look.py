"""The command that draws one sentence."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.evaluate import ABLATION_FLAGS, listed_heads
from syntaxjax.cli.flags import Form, Parser, command_flags, set_command
from syntaxjax.cli.tables import Printable, render
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain


def look(parser: Parser) -> None:
    """Draw a sentence's attention, tree and surprisal, for one model or several side by side."""
    flags = command_flags(syntaxjax.look)
    ablate, ablate_with, ablate_data = ABLATION_FLAGS
    flags["model"].form = Form(action="extend", nargs="+", metavar="MODEL")
    flags["heads"].form = ablate.form
    flags["figure"].form = Form(metavar="FILE")
    beside = dataclasses.replace(ablate, help="Draw each model again, with these heads removed.")
    set_command(parser, _look, [*flags.values(), beside, ablate_with, ablate_data], _render)


def _look(
    model: Sequence[str],
    heads: Sequence[str] | None = None,
    ablate: Sequence[str] = (),
    ablate_with: str | None = None,
    ablate_data: Sequence[str] | None = None,
    **options: Any,
) -> Printable:
    if (ablate_with or ablate_data) and not ablate:
        raise UserError("Name the heads to remove with --ablate, as in --ablate 2.3,4.1.")
    models: list[Any] = list(model)
    if ablate:
        models = []
        for name in model:
            loaded = syntaxjax.load_model(name, components=options.get("components", ()))
            needs_text = ablate_with != "zero" and not (ablate_data or loaded.run)
            ablated = syntaxjax.ablate(
                loaded,
                listed_heads(ablate),
                replace_with=ablate_with or "mean",
                data=options.get("data") if needs_text else ablate_data,
                encoding=options.get("encoding", "utf-8"),
            )
            models += [loaded, ablated]
    drawn = syntaxjax.look(models, heads=heads and listed_heads(heads), **options)
    views = [dataclasses.asdict(view) for view in drawn.models]
    result = {"text": drawn.text, "words": drawn.words, "parents": drawn.parents, "models": views}
    return plain(result | {"figure": options.get("figure")})


def _render(result: Mapping[str, Any]) -> str:
    views = dict(enumerate(result["models"], 1))
    models = [
        {
            "": number,
            "model": view["model"],
            "step": "" if view["step"] is None else view["step"],
            "heads": list(view["attention"]),
        }
        for number, view in views.items()
    ]
    words = []
    for index, word in enumerate(result["words"]):
        row = {f"model {number}": view["surprisal"][index] for number, view in views.items()}
        unknown = [f"model {number}" for number, view in views.items() if view["unknown"][index]]
        words.append({"word": word} | row | ({"unknown to": ", ".join(unknown)} if unknown else {}))
    tables = render({"Models": models, "Surprisal (nats)": words})
    figure = result["figure"] or "none; name a file with --figure"
    return f"{tables}\n\n{render({'Figure:': figure})}"
