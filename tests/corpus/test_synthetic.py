import collections

import conllu
import numpy as np

from syntaxjax import write_synthetic
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles


def test_the_text_is_zipfian_with_well_formed_trees_and_matching_pairs(tmp_path):
    train, _, pairs = write_synthetic(str(tmp_path), sentences=8000, pairs_per_paradigm=20)
    trees = conllu.parse(train.read_text())

    def size(node):
        return 1 + sum(map(size, node.children))

    assert all(size(tree.to_tree()) == len(tree) for tree in trees)
    words = [word for tree in trees for word in tree]
    assert {"acl:relcl", "nsubj:pass", "nmod"} <= {word["deprel"] for word in words}
    counts = sorted(collections.Counter(word["form"].lower() for word in words).values())[::-1]
    assert len(counts) > 1200
    slope = np.polyfit(np.log(np.arange(1, 501)), np.log(counts[:500]), 1)[0]
    assert -1.5 < slope < -0.8
    sentences = {tree.metadata["text"] for tree in trees}
    for pair in PairFiles(pairs):
        assert pair.paradigm.startswith("synthetic")
        assert pair.bad != pair.good
        assert pair.bad not in sentences
