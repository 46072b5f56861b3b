import pytest
from support import write

from syntaxjax import UserError
from syntaxjax.eval_data.source_target import pairs_of, read_chunks
from syntaxjax.eval_data.tables import RowSource
from syntaxjax.finetuning.seq2seq_tasks import TaskFiles, draw
from syntaxjax.step.metrics import canonical_cogs

PAIRS = [('He said "no"', "NA"), ("12", "a, b")]


def read_pairs(path, columns=()):
    return pairs_of(RowSource(path), columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'He said "no"\tNA\n12\ta, b'),
        (
            "a.TSV",
            '\ufeffMy pairs\r\nTarget\tid\tSource\r\nNA\t1\tHe said "no" \r\n\r\na, b\t2\t12\r\n',
        ),
        ("a.csv", 'src;trg\n"He said ""no""";NA\n;\n12;a, b\n'),
        (
            "a.jsonl",
            '{"Input": "He said \\"no\\"", "output": "NA"}\n{"input": 12, "output": "a, b"}',
        ),
    ],
)
def test_files_as_users_save_them(tmp_path, name, text):
    assert [pair[:2] for pair in read_pairs(write(tmp_path / name, text))] == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "a\tb\nc\n", "line 2: no text in target"),
        ("a.tsv", "a\tb\tc\td\n", "line 1: 4 cells"),
        ("a.tsv", "a;b\nc;d\n", "has no tabs"),
        ("a.csv", "a,b\n", "no header line with the columns source and target"),
        ("a.csv", "source,target\n", "no rows"),
    ],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_pairs(write(tmp_path / name, text))


def test_chunk_tags_become_brackets(tmp_path):
    text = "\ufeffThe DT B-NP\r\nferry\tNN\tI-NP \nit B-NP\nleft I-VP\n. . O\n\n\nGo VB b-vp"
    assert [pair[:2] for pair in read_chunks(write(tmp_path / "a.txt", text))] == [
        ("The ferry it left .", "( NP The ferry ) ( NP it ) ( VP left ) ."),
        ("Go", "( VP Go )"),
    ]
    with pytest.raises(UserError, match="line 2: expected a word"):
        read_chunks(write(tmp_path / "a.txt", "The DT B-NP\nferry NN\n"))


def test_few_shot_draws_differ_by_seed_and_never_test_a_drawn_source(tmp_path):
    for name, numbers in (("train", range(30)), ("test", range(25, 40))):
        lines = "".join(f'{{"src": "s{n}", "trg": "{name}"}}\n' for n in numbers)
        write(tmp_path / "ATP" / f"{name}.jsonl", lines)
    task = TaskFiles(tmp_path).read("passivisation")
    first, second = (draw(task.splits(seed), 10, None, seed) for seed in (0, 1))
    assert task.counts == {"repeated_sources_removed": 5}
    assert first.train != second.train
    assert len(first.train) == 10
    assert sorted(p.source for p in first.train + first.test) == sorted(f"s{n}" for n in range(40))
    assert set(draw(task.splits(0), 10, 7, 0).test) < set(first.test)
    for folder in (tmp_path, tmp_path / "ATP"):
        with pytest.raises(UserError, match="VEM"):
            TaskFiles(folder).read("verb_emphasis")


@pytest.mark.slow
def test_the_public_files_load_whole(public_data):
    chunks = TaskFiles(public_data / "chunking").read("chunking").splits(0)
    sizes = [(len(part), sum(len(p.source.split()) for p in part)) for part in chunks[:2]]
    assert sizes == [(8936, 211727), (2012, 47377)]
    slog = TaskFiles(public_data / "slog").read("slog").splits(0)
    assert (len(slog.train), len(slog.test)) == (32755, 21000)
    assert len({pair.category for pair in slog.test}) == 21
    assert all(canonical_cogs(pair.target) for pair in slog.train + slog.test)
    for name, rows in (
        ("passivisation", 2735),
        ("verb_emphasis", 1201),
        ("adjective_emphasis", 696),
    ):
        task = TaskFiles(public_data / "styleptb").read(name)
        assert len(task.splits(0).train) + task.counts["repeated_sources_removed"] == rows
