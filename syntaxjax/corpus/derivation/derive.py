"""From a prepared dataset to another. It streams, and keeps only a few bytes for each sentence."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from tqdm.auto import tqdm

from syntaxjax.corpus.datasets.columns import LABELS, Chunk, count_columns, encode_sentences
from syntaxjax.corpus.datasets.dataset import Dataset, Part
from syntaxjax.corpus.datasets.manifest import (
    PARTS,
    DerivationRecord,
    Description,
    Manifest,
    PartName,
)
from syntaxjax.corpus.datasets.packed import Passage
from syntaxjax.corpus.datasets.writer import DatasetWriter, write_dataset
from syntaxjax.corpus.derivation.filters import Filter, FilterLike, load_filter, matcher_of
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.scripts import guessed_words, is_unspaced
from syntaxjax.errors import UserError
from syntaxjax.storage.paths import PathLike, is_remote, location
from syntaxjax.storage.records import digest_of

log = logging.getLogger(__name__)

_SENTENCES_PER_BLOCK = 2048
_EXAMPLES, _EXAMPLE_CHARACTERS = 5, 200


def derive(
    data: PathLike,
    out: PathLike | None = None,
    *,
    remove: FilterLike | None = None,
    keep: FilterLike | None = None,
    size_of: PathLike | None = None,
    reorder: str | None = None,
    seed: int = 0,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Writes a dataset with the tokenizer and the held-out sentences of `data`, without parsing.

    It filters, then cuts down to a size, and then reorders. Repeating the command resumes it.

    Args:
        data: A prepared dataset, which is left as it is.
        out: A new folder, or a `gs://` path.
        remove: Drop the training sentences that match: passive, subject_with_pp,
            subject_with_relative, demonstrative_adjective, existential_there, reflexive, or a
            pattern for spaCy's DependencyMatcher, as JSON or in a .json file. In Python, also the
            pattern itself, or a function from a sentence to True or False.
        keep: The same, but drop all the others.
        size_of: Drop random training sentences, until as many tokens are left as this dataset has.
        reorder: Move each sentence's words, in the held-out text too: reverse, shuffle,
            fixed_shuffle, or window:N for a fixed shuffle within windows of N words.
        seed: The seed of the random sentences and of the shuffles.
        dry_run: Only say what would be written.

    Returns:
        The new training part's `sentences` and `tokens`; those of the source; those that a filter
        matched; a few `examples`; and the `description` that a report's methods will have.
    """
    if remove is not None and keep is not None:
        raise UserError("Name --remove or --keep, and not both. For two filters, derive twice.")
    if all(option is None for option in (remove, keep, size_of, reorder)):
        raise UserError("Say what to change, with --remove, --keep, --size_of or --reorder.")
    if type(seed) is not int or seed < 0:
        raise UserError(f"seed is {seed!r}, but must be a whole number, and not negative.")
    given = keep if remove is None else remove
    chosen = None if given is None else load_filter(given)
    reordering = None if reorder is None else Reordering.named(reorder, seed)
    source, other = Dataset(data), None if size_of is None else Dataset(size_of)
    _check_source(source, other, reordering)
    folder = None if dry_run else _new_folder(out, source)

    sizes, matched, examples = _survey(source, chosen, reordering)
    kept, steps = np.ones(len(sizes), bool), list[str]()
    record = DerivationRecord(source=source.manifest["fingerprint"], seed=seed, description=steps)
    summary: dict[str, Any] = {"source_sentences": len(sizes), "source_tokens": int(sizes.sum())}
    if chosen:
        _require_some_matches(matched, chosen, source)
        count, tokens = int(matched.sum()), int(sizes.sum(where=matched))
        summary |= {"matched_sentences": count, "matched_tokens": tokens}
        kept, action = (matched, "keep") if remove is None else (~matched, "remove")
        record["filter"] = {"action": action, "name": chosen.name, "patterns": [*chosen.patterns]}
        steps.append(
            f"Of {len(sizes):,} training sentences, the {count:,} that matched the filter "
            f"“{chosen.name}” were {'kept' if remove is None else 'removed'} ({tokens:,} tokens)."
        )
    if other:
        before, kept = int(sizes.sum(where=kept)), _cut_down(sizes, kept, other, seed)
        record["size_of"] = other.manifest["fingerprint"]
        steps.append(
            f"Random training sentences were removed (seed {seed}), which left "
            f"{sizes.sum(where=kept):,} of {before:,} tokens."
        )
    if reordering:
        record["reorder"] = reordering.kind
        steps.append(f"The words of each sentence were {reordering.in_words()}.")
    summary |= {"sentences": int(kept.sum()), "tokens": int(sizes.sum(where=kept))}
    if folder:
        manifest = _Writing(source, kept, reordering).write(folder, record)
        summary = {"dataset": str(out), **summary, "tokens": manifest["tokens"]}
    return summary | {"description": " ".join(steps), "examples": examples}


def _check_source(source: Dataset, other: Dataset | None, reordering: Reordering | None) -> None:
    manifest = source.manifest
    if Reordering.of(manifest.get("derivations", ())):
        raise UserError(
            f"The words of {source.path} are reordered already. Derive from the dataset that it "
            "was made from: one command can filter and reorder."
        )
    if other and other.manifest["tokenizer_fingerprint"] != manifest["tokenizer_fingerprint"]:
        raise UserError(
            f"{other.path} has another tokenizer than {source.path}, so their tokens are not the "
            "same measure of size. Prepare it with --tokenizer."
        )
    if reordering and any(file["unspaced"] for file in manifest["sources"]):
        raise UserError(
            f"--reorder moves the words between spaces, and {source.path} has text without spaces. "
            "Prepare it, and write its minimal pairs, with a space between words."
        )
    if reordering and source.train.counts["sentences_with_brackets"]:
        log.warning("Reordering breaks constituents apart, so the new dataset has no brackets.")


def _new_folder(out: PathLike | None, source: Dataset) -> Path:
    if out is None:
        raise UserError("Name a new folder with --out, or add --dry_run.")
    folder = location(out)
    new, old = (Path(str(x)) if is_remote(x) else x.resolve() for x in (folder, source.folder))
    if new.is_relative_to(old):
        raise UserError(f"{out} is, or lies in, the dataset that is read. Name a new folder.")
    return folder


def _survey(
    source: Dataset, chosen: Filter | None, reordering: Reordering | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each training sentence's tokens and whether it matches, and some examples as they will be."""
    matches = matcher_of(chosen, source) if chosen else None
    total = source.train.counts["sentences"]
    sizes, matched, examples = np.zeros(total, np.int16), np.ones(total, bool), []
    blocks = source.train.blocks(_SENTENCES_PER_BLOCK)
    for first, block in tqdm(blocks, "Reading", _block_count(source.train), mininterval=2, delay=2):
        own = slice(first, first + len(block))
        sizes[own] = block.columns["sentence_tokens"]
        if matches:
            matched[own] = matches(block)
        for index in np.flatnonzero(matched[own])[:_EXAMPLES].tolist():
            sentence = block[index]
            if reordering:
                sentence = reordering.apply(sentence, block.place(first + index))
            examples.append(sentence.text.strip()[:_EXAMPLE_CHARACTERS])
    spread = examples[:: max(1, len(examples) // _EXAMPLES)][:_EXAMPLES]
    return sizes, matched, spread if chosen or reordering else []


def _block_count(part: Part) -> int:
    return -(-part.counts["sentences"] // _SENTENCES_PER_BLOCK)


def _require_some_matches(matched: np.ndarray, chosen: Filter, source: Dataset) -> None:
    if matched.all() or not matched.any():
        raise UserError(
            f"The filter “{chosen.name}” matches {'all' if matched.any() else 'none'} of the "
            f"{len(matched):,} training sentences of {source.path}. Change it."
        )
    unparsed = len(matched) - source.train.counts["sentences_with_trees"]
    if chosen.patterns and unparsed:
        log.warning("%s training sentences have no tree for the pattern to match.", f"{unparsed:,}")


def _cut_down(sizes: np.ndarray, kept: np.ndarray, other: Dataset, seed: int) -> np.ndarray:
    """Each block gives up the same share of its tokens. What one cannot fill, the next one does."""
    available, wanted = int(sizes.sum(where=kept)), other.manifest["tokens"]
    if wanted > available:
        raise UserError(
            f"{other.path} has {wanted:,} tokens, and there are only {available:,} to choose from. "
            "--size_of must name the smaller dataset."
        )
    random, fewer, seen, taken = np.random.default_rng(seed), np.zeros_like(kept), 0, 0
    for first in range(0, len(sizes), _SENTENCES_PER_BLOCK):
        order = first + random.permutation(np.flatnonzero(kept[first:][:_SENTENCES_PER_BLOCK]))
        seen += int(sizes[order].sum())
        chosen = order[taken + sizes[order].cumsum() <= wanted * seen // available]
        fewer[chosen], taken = True, taken + int(sizes[chosen].sum())
    # Less than one sentence is missing now. Short ones from anywhere make that up.
    for index in random.permutation(np.flatnonzero(kept & ~fewer & (sizes <= wanted - taken))):
        if taken + int(sizes[index]) <= wanted:
            fewer[index], taken = True, taken + int(sizes[index])
    if not taken:
        raise UserError(f"{other.path} has fewer tokens than one sentence. Name a larger dataset.")
    return fewer


class _Writing(NamedTuple):
    source: Dataset
    kept: np.ndarray  # [training sentences]
    reordering: Reordering | None

    def write(self, folder: Path, record: DerivationRecord) -> Manifest:
        source, manifest = self.source, self.source.manifest
        # A function is known by what it has matched.
        choice = hashlib.sha256(self.kept.data).hexdigest()
        recipe = digest_of([manifest["recipe"], record, choice, _SENTENCES_PER_BLOCK])

        def fill(writer: DatasetWriter, where: Path) -> Description:
            if not writer.chunks:
                source.copy_tokenizer(where)
                writer.number_labels_as(manifest)
            total = sum(_block_count(getattr(source, name)) for name in PARTS)
            blocks = itertools.islice(self._blocks(), writer.chunks, None)
            for name, first, block in tqdm(
                blocks, "Writing", total, initial=writer.chunks, mininterval=2, delay=2
            ):
                writer.append(name, self._chunk(name, first, block))
            if self.reordering:
                record["hashes_as_written"] = {
                    name: part.hashes()
                    for name, part in (("dev", source.dev), ("test", source.test))
                    if writer.tokens_in(cast(PartName, name)) == part.counts["tokens"] > 0
                }
            keys = Description.__required_keys__
            description = cast(Description, {x: v for x, v in manifest.items() if x in keys})
            description["derivations"] = [*manifest.get("derivations", ()), record]
            return description

        return write_dataset(folder, recipe, fill)

    def _blocks(self) -> Iterator[tuple[PartName, int, Part]]:
        """A document whose first sentence is removed starts at its first one that is left."""
        is_start_removed = False
        for first, block in self.source.train.blocks(_SENTENCES_PER_BLOCK):
            starts = block.columns["sentence_starts_document"]
            for index, is_kept in enumerate(self.kept[first : first + len(block)].tolist()):
                starts[index] |= is_start_removed
                is_start_removed = bool(starts[index]) and not is_kept
            yield "train", first, block
        for name in PARTS[1:]:
            for first, block in getattr(self.source, name).blocks(_SENTENCES_PER_BLOCK):
                yield name, first, block

    def _chunk(self, name: PartName, first: int, block: Part) -> Chunk:
        is_train = name == "train"
        kept = self.kept[first : first + len(block)] if is_train else np.ones(len(block), bool)
        indices, tokenizer = np.flatnonzero(kept).tolist(), self.source.tokenizer
        words = self._count_words(block, indices)
        if self.reordering and indices:
            moved = (self.reordering.apply(block[n], block.place(first + n)) for n in indices)
            chunk = encode_sentences(list(map(Passage.of, moved)), tokenizer, source=0)
            chunk.columns["sentence_source"] = block.columns["sentence_source"][kept]
        else:
            columns = block.columns_of(kept)
            labels = {column: self.source.manifest[key] for column, key in LABELS.items()}
            counts = count_columns(columns, words["words"], tokenizer.unknown_id)
            chunk = Chunk(columns, counts, labels)
        chunk.counts["whitespace_words"] = words["whitespace_words"]
        # `prepare` counts by line, and a parser may have ended a sentence where there is no space.
        if not is_train or self.kept.all():
            of_part = getattr(self.source, name).counts["whitespace_words"]
            chunk.counts["whitespace_words"] = 0 if first else of_part
        return chunk

    def _count_words(self, block: Part, indices: list[int]) -> Counter[str]:
        """As `prepare` does."""
        files, counts = self.source.manifest["sources"], Counter[str]()
        for index, file in zip(indices, block.columns["sentence_source"][indices], strict=True):
            text, forms, _ = block.strings(index)
            lacks_spaces = files[file]["unspaced"] and is_unspaced(text)
            spaced = len((forms or guessed_words(text)) if lacks_spaces else text.split())
            counts["words"] += len(forms) or spaced
            counts["whitespace_words"] += spaced
        return counts
