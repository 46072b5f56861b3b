"""Invented content words with English inflection, drawn with Zipfian frequencies."""

import itertools
import random

_ONSETS = "b bl br ch cl d dr f fl g gl gr j k l m n p pl pr r sk sl sn st t tr v w z".split()  # noqa: SIM905
_VOWELS = ("a", "e", "i", "o", "u", "oo", "ai", "ea")
# Suffixes attach to each of these without a change of spelling.
_CODAS = ("ck", "ld", "lk", "lp", "mp", "nd", "nk", "nt", "rb", "rk", "rm", "rn", "sk", "ft")

_CLASS_SIZES = {
    "animate": 200,
    "thing": 260,
    "transitive": 140,
    "intransitive": 70,
    "saying": 10,
    "adjective": 160,
    "adverb": 50,
    "name": 40,
}
_SHARED_STEMS = 30  # nouns that are also verbs, so that some tokens have mixed POS profiles


class Lexicon:
    """The same words for every seed; only the draws differ."""

    def __init__(self) -> None:
        stems = ["".join(parts) for parts in itertools.product(_ONSETS, _VOWELS, _CODAS)]
        random.Random(0).shuffle(stems)
        unused = iter(stems)
        self.lemmas = {
            word_class: list(itertools.islice(unused, size))
            for word_class, size in _CLASS_SIZES.items()
        }
        self.lemmas["thing"][5 : 5 + 4 * _SHARED_STEMS : 4] = self.lemmas["transitive"][
            :_SHARED_STEMS
        ]
        self.lemmas["adjective"] = [stem + "ish" for stem in self.lemmas["adjective"]]
        self.lemmas["adverb"] = [stem + "ly" for stem in self.lemmas["adverb"]]
        self.lemmas["name"] = [stem.capitalize() + "a" for stem in self.lemmas["name"]]
        self._cumulative = {
            word_class: list(itertools.accumulate(1 / rank for rank in range(1, size + 1)))
            for word_class, size in _CLASS_SIZES.items()
        }

    def draw(self, word_class: str, rng: random.Random) -> str:
        """A lemma, with probability proportional to 1 / rank."""
        return rng.choices(self.lemmas[word_class], cum_weights=self._cumulative[word_class])[0]
