"""The manual's commands, code and links."""

import glob
import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import SENTENCES, SMALL, write

import syntaxjax
from syntaxjax.cli.main import build_parser, main
from syntaxjax.cli.train import config_of, split_overrides
from syntaxjax.corpus.readers.treebank import read_treebank

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# In an order in which each finds what the earlier ones made.
RUN_IN_ORDER = (
    "data README tutorial configs methods recipes probes syntax_probes behaviour studies "
    "reports own_idea babylm huggingface finetuning transformations derive"
)
NEEDS_A_DOWNLOAD = re.compile(r"gpt2|bert|pythia|t5-small|glue_data")
TINY = SMALL | {"probes.limit": 2, "probes.pairs_limit": 1, "probes.every": 0}
TINY |= {"probes.per_decade": 0, "model.layers": 2, "eval.every": 1, "checkpoint.every": 1}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("syntaxjax "))
    return [each[1:] for each in words if not {"...", "PROBE"} & set(each)]


def save_components(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    page = (ROOT / "docs" / "own_idea.md").read_text()
    for name, code in re.findall(r"Save \w+ as `(.*?)`.*?```python\n(.*?)```", page, re.DOTALL):
        write(folder / name, code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_components(tmp_path)
    for arguments in commands(page):
        rest, overrides = split_overrides(arguments)
        files = [file for flag, file in itertools.pairwise(rest) if flag == "--components"]
        build_parser(rest).parse_args(rest)
        config_of("mlm:tiny", overrides, files)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in syntaxjax.__all__ if f"`{name}`" not in text] == []


@pytest.fixture
def users_files(synthetic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part, trees in (("train", synthetic[0]), ("dev", synthetic[1])):
        text = "\n".join(sentence.text for sentence in list(read_treebank(trees))[:600])
        write(tmp_path / "text" / part / "text.txt", text)
        rows = [f"{part} {text},{len(text) % 2}" for text in SENTENCES]
        write(tmp_path / f"{part}.csv", "\n".join(["text,label", *rows]))
    for name in ("train", "trees", *(f"en_ewt-ud-{part}" for part in ("train", "dev", "test"))):
        shutil.copy(synthetic[0 if "train" in name else 1], f"{name}.conllu")
    write(tmp_path / "brackets.txt", "( [ ] )\n{ }\n" * 20)
    Path("blimp/data").mkdir(parents=True)
    shutil.copy(synthetic[2], "blimp/data")
    save_components(tmp_path)


def at_small_size(arguments):
    """The same commands, for a few steps of a smaller model."""
    arguments = [re.sub(r"(?<=[=/])300$", "2", each) for each in arguments]
    entry = {"train.words": 600, "checkpoint.words": (500,), "data.short_length": 16}
    keys = TINY | (entry if "entry" in str(arguments) else {})
    tiny = [f"--config.{key}={value}" for key, value in keys.items()]
    more = {
        "prepare": ["--workers=1", *([] if "--tokenizer" in arguments else ["--vocab_size=420"])],
        "parser": ["--epochs=1"],
        "train": tiny,
        "study": [*tiny, "--seeds=0", "--limit=2", "--arms=baseline"],
        "report": ["--limit=2"],
        "eval": ["--limit=20"] if "--limit" in arguments else [],
        "track": ["--limit=2", *([] if "--probes" in arguments else ["--probes=uas,pairs"])],
    }
    expanded = [name for each in arguments for name in glob.glob(each) or [each]]  # noqa: PTH207
    return expanded + more.get(arguments[0], [])


@pytest.mark.slow
def test_the_commands_that_need_no_download_run(users_files, quick_reports, capsys):
    by_name, done = {page.stem: page for page in PAGES}, []
    for arguments in (each for name in RUN_IN_ORDER.split() for each in commands(by_name[name])):
        if NEEDS_A_DOWNLOAD.search(" ".join(arguments)):
            continue
        if arguments in done:
            continue
        done.append(arguments)
        if arguments[0] in ("prepare", "merge"):  # several pages make the same dataset
            shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        if "--workdir=runs/first" in arguments:  # and their first run
            shutil.rmtree("runs/first", ignore_errors=True)
        shards = [f"{n}/4" for n in range(4)] if "--shard" in arguments else ["0/4"]
        for shard in shards:
            own = [
                a.replace("0/4", shard).replace("shards/0", f"shards/{shard[0]}") for a in arguments
            ]
            assert main(at_small_size(own)) == 0, (own, capsys.readouterr().err)
    exec(blocks(by_name["reports"], "python")[-1], {})
    assert Path("anisotropy.pdf").stat().st_size


@pytest.mark.slow
def test_the_python_examples_run(users_files, monkeypatch):
    load_config, names = syntaxjax.load_config, {}
    monkeypatch.setattr(
        syntaxjax, "load_config", lambda name, keys: load_config(name, keys | SMALL)
    )
    exec("".join(blocks(ROOT / "docs" / "python.md", "python")), names)
    assert "state_size" in Path("runs/small_states/metrics.jsonl").read_text()
