"""Looking at one sentence: its tree, each word's surprisal, and what chosen heads attend to.

Shape letters: B rows, L layers, H heads, W words.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from syntaxjax.config.catalogue import References
from syntaxjax.corpus.parsing.annotation import annotate
from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.scripts import guessed_words
from syntaxjax.corpus.sentence import ROOT, Sentence, Word
from syntaxjax.corpus.tokenizers.alignment import stripped, words_of_pieces
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.interventions import Heads, read_heads, select
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.inference.text import MissingData, Text, frame, room_for_text
from syntaxjax.losses.attention_penalty import word_attention
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.attention.sentence_figure import ModelView, arcs_of, draw_sentence
from syntaxjax.probes.figure_files import figure_path, notebook_png, save_figure
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

MOST_WORDS, MOST_MAPS, MOST_MODELS = 100, 16, 4


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceFigure:
    """What `look` returns. It shows itself in a notebook.

    Attributes:
        text: The sentence.
        words: Its W words.
        parents: Each word's parent, counted from 1 as in CoNLL-U; 0 for a root, and -1 for none.
        models: For each model, its `surprisal` [W] in nats, and by head its `attention` [W, W]
            from each row's word to each column's, as in `models[0].attention["2.3"]`.
        figure: The Matplotlib figure.
    """

    text: str
    words: list[str]
    parents: list[int]
    models: list[ModelView] = dataclasses.field(repr=False)
    figure: Figure = dataclasses.field(repr=False)

    def _repr_png_(self) -> bytes:
        return notebook_png(self.figure)


def look(
    model: ModelLike | Sequence[ModelLike],
    text: str | None = None,
    *,
    data: TextData | None = None,
    number: int = 1,
    parser: str | None = None,
    heads: Heads | None = None,
    scoring: str | None = None,
    figure: PathLike | None = None,
    components: References = (),
    encoding: str = "utf-8",
) -> SentenceFigure:
    """Draws a sentence's attention, beside its tree and each word's surprisal.

    A word's attention is the mean over its pieces, summed over the other word's. A T5's is its
    encoder's. The result shows itself as the last line of a notebook's cell.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder; or up to four of
            them, to be drawn side by side.
        text: The sentence. With `data`, some text that it contains.
        data: A treebank, text or a dataset to take the sentence from. Without it or `text`, the
            first run's held-out sentences.
        number: Which of those sentences, from 1.
        parser: A spaCy pipeline, such as `en_core_web_sm`, whose tree is drawn.
        heads: Each a layer and a head, both from 0, such as `2.3,4.1`. By default those with most
            weight on this sentence's arcs or, without arcs, on one other word.
        scoring: As for `surprisal`. It also decides in which direction a hybrid attends.
        figure: A `.png` or `.pdf` file that gets the figure.
        components: The file of a family or objective of your own that a model needs.
        encoding: The encoding of the input files.
    """
    named = list(model) if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if not 0 < len(named) <= MOST_MODELS:
        raise UserError(f"{len(named)} models are named, and a figure takes 1 to {MOST_MODELS}.")
    chosen = [] if heads is None else [f"{layer}.{head}" for layer, head in read_heads(heads)]
    if (maps := len(chosen) * len(named)) > MOST_MAPS:
        raise UserError(
            f"These heads and models make {maps} maps, and a figure has room for {MOST_MAPS}."
        )
    path = figure_path(figure)
    models = [load_model(name, components=components) for name in named]
    for loaded in models:
        select(loaded, "heads", heads=chosen or None)  # it refuses a head that the model lacks
    sentence = _with_words(_find_sentence(models[0], text, data, number, encoding), parser)

    views = [_view(loaded, sentence, scoring) for loaded in models]
    shown = [chosen] * len(models) if chosen else _default_heads(models, views, sentence)
    views = [_with_heads(view, own) for view, own in zip(views, shown, strict=True)]
    drawn = draw_sentence(sentence, views, "" if chosen else _note_on_heads(models, sentence))
    if path:
        save_figure(drawn, path)
    forms, parents = [word.form for word in sentence.words], [word.head for word in sentence.words]
    return SentenceFigure(sentence.text, forms, parents, views, drawn)


def _find_sentence(
    model: Model, text: str | None, data: TextData | None, number: int, encoding: str
) -> Sentence:
    require_positive(number=number)
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UserError(f"The text is {text!r:.60}, but must be one sentence, as a string.")
    if text is not None and not is_named(data):
        if number != 1:
            raise UserError("--number picks a sentence of --data. Name some, or drop --number.")
        return Sentence(text)
    try:
        source = Text(model, data, None, encoding)
    except MissingData as error:
        raise UserError(f"{error.cause} Give a sentence with --text, or name --data.") from None
    matches = (sentence for _, sentence in source.sentences() if (text or "") in sentence.text)
    count = 0
    for count, sentence in enumerate(matches, 1):
        if count == number:
            return sentence
    which = f" with the text {text!r}" if text else ""
    raise UserError(f"There is no sentence {number}{which} in {source.name}: it has {count}.")


def _with_words(sentence: Sentence, parser: str | None) -> Sentence:
    """The parser's, or else its own, or else what stands between its spaces."""
    sentence = stripped(sentence)
    if parser or not sentence.words:
        text = sentence.text
        words = tuple(Word(text[start:end], start, end) for start, end in guessed_words(text))
        sentence = Sentence(text, words)
    if parser and len(sentence.words) <= MOST_WORDS:
        sentence = _parsed(sentence.text, parser)
    if len(sentence.words) > MOST_WORDS:
        raise UserError(
            f"The sentence has {len(sentence.words)} words, and a figure has room for "
            f"{MOST_WORDS}. Choose a shorter one."
        )
    return sentence


def _parsed(text: str, parser: str) -> Sentence:
    """Where the parser finds several sentences, they stay together, each with its own root."""
    text = " ".join(text.split())  # spaCy would make a word of a second space
    whole = Sentence("")
    for part in annotate(parser, [Sentence(text)])[0]:
        characters, count = len(whole.text), len(whole.words)
        moved = (
            word._replace(
                start=word.start + characters,
                end=word.end + characters,
                head=word.head + count if word.head > ROOT else word.head,
            )
            for word in part.words
        )
        whole = Sentence(whole.text + part.text, (*whole.words, *moved))
    if not whole.has_tree:
        raise UserError(f"The spaCy pipeline {parser} gives the sentence no tree. Name another.")
    return whole


def _view(model: Model, sentence: Sentence, scoring: str | None) -> ModelView:
    """With all of the model's heads."""
    scoring = scoring_of(model, scoring, left_to_right=True)
    (encoding,) = model.tokenizer.encode([sentence.text])
    if not 0 < len(encoding.ids) <= room_for_text(model):
        raise UserError(
            f"The sentence has {len(encoding.ids)} tokens for {model.name}, which was trained on "
            f"1 to {room_for_text(model)}. Choose another."
        )
    owners = np.array(words_of_pieces(encoding.offsets, sentence.spans))
    words = np.arange(len(sentence.words))
    has_pieces = np.isin(words, owners)
    attention = _attention(model, encoding.ids, owners, scoring)[..., : len(words), : len(words)]
    attention = np.where(np.outer(has_pieces, has_pieces), attention, np.nan)
    ((_, by_word),) = RegionScorer(model, scoring)([(0, Regions(sentence.text, sentence.spans))])
    return ModelView(
        model=model.name,
        step=model.step,
        scoring=scoring,
        causal=model.objective.scores_left_to_right(scoring),
        surprisal=np.array([tokens.sum() if len(tokens) else np.nan for tokens in by_word]),
        unknown=np.isin(words, owners[np.array(encoding.ids) == model.tokenizer.unknown_id]),
        attention={
            f"{layer}.{head}": attention[layer, head]
            for layer, head in np.ndindex(attention.shape[:2])
        },
    )


def _attention(model: Model, ids: Sequence[int], owners: np.ndarray, scoring: str) -> np.ndarray:
    """[L, H, MOST_WORDS, MOST_WORDS] on the input that the scoring reads, with nothing masked."""
    tokens, word_ids = frame(model, ids, owners)
    if not len(model.objective.scored_positions(frame(model, [0], [0]), scoring)):
        tokens, word_ids = tokens[1:], word_ids[1:]  # this scoring has no start token
    causal = model.objective.scores_left_to_right(scoring)
    row = {"tokens": tokens, "word_ids": word_ids, "causal": causal}
    ((_, weights),) = map_rows(_between_words, model, [(0, row)], batch_rows=1)
    return weights


@jax.jit(static_argnums=0)
def _between_words(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, L, H, MOST_WORDS, MOST_WORDS]"""
    outputs = bind(architecture, params).body(
        rows, observe=lambda heads: word_attention(heads.weights, rows["word_ids"], MOST_WORDS)
    )
    return jnp.stack(outputs.observed, axis=1)


def _default_heads(
    models: Sequence[Model], views: Sequence[ModelView], sentence: Sentence
) -> list[list[str]]:
    """For each model. An edited copy, or another checkpoint, shows the same heads as the first."""
    count, by_name = 3 if len(models) == 1 else 2, dict[str, list[str]]()
    for model, view in zip(models, views, strict=True):
        scores = {head: _head_score(weights, sentence) for head, weights in view.attention.items()}
        best = sorted(scores, key=lambda head: -scores[head])[:count]
        by_name.setdefault(model.unedited_name, best)
    return [by_name[model.unedited_name] for model in models]


def _note_on_heads(models: Sequence[Model], sentence: Sentence) -> str:
    target = "this sentence's arcs" if arcs_of(sentence).any() else "one other word"
    has_copies = len({model.unedited_name for model in models}) < len(models)
    where = ", in a model's leftmost version" if has_copies else ""
    return f"These heads were chosen for having most weight on {target}{where}."


def _head_score(weights_WW: np.ndarray, sentence: Sentence) -> float:
    """The weight on the arcs, in the head's better direction.

    Without arcs, the weight that each word gives to the other word that it attends to most.
    """
    to_others = np.nan_to_num(weights_WW) * (1 - np.eye(len(weights_WW)))
    is_parent = arcs_of(sentence)
    if is_parent.any():
        return max(to_others[is_parent].sum(), to_others[is_parent.T].sum())
    return to_others.max(axis=1).sum()


def _with_heads(view: ModelView, heads: Sequence[str]) -> ModelView:
    return dataclasses.replace(view, attention={head: view.attention[head] for head in heads})
