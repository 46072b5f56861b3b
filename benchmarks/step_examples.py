"""How many STEP examples one core makes in a second, with the paper's settings.

    taskset -c 0 python benchmarks/step_examples.py DATASET

An example is read from the dataset, transformed, tokenised and packed. Dropped ones take time and
are not counted.
"""

import argparse
import time

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.step.examples import ExampleMaker, TreeSource
from syntaxjax.step.packing import BatchLayout
from syntaxjax.step.transformations import RuleSpace

BATCH_SIZE, EPOCHS = 80, 3


def measure(dataset: Dataset) -> None:
    tokenizer = dataset.tokenizer.for_t5()
    relations = tuple(sorted(filter(None, dataset.manifest["relations"])))
    maker = ExampleMaker(tokenizer, RuleSpace(relations))
    source = TreeSource(dataset, maker, BATCH_SIZE, seed=0, held_out=0)
    layout = BatchLayout.fitted(source.sample, BATCH_SIZE, longest=source.longest)
    steps = -(-len(source.sentences) // BATCH_SIZE)
    maker.forget_words()  # so the first epoch pays for splitting each new word
    for epoch in range(EPOCHS):
        made, start = 0, time.perf_counter()
        for step in range(epoch * steps, (epoch + 1) * steps):
            examples, _ = source.examples(step)
            layout.pack(examples, tokenizer.padding_id)
            made += len(examples)
        rate = made / (time.perf_counter() - start)
        print(f"Epoch {epoch + 1}: {made:,} examples, {rate:,.0f} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="A folder that `syntaxjax prepare` wrote, with trees.")
    measure(Dataset(parser.parse_args().dataset))
