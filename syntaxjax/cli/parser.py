"""`syntaxjax parser`."""

from syntaxjax.cli.flags import COUNT, ENCODING_HELP, PATHS, SWITCH, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Train a spaCy tagger, lemmatiser and parser on a treebank, for `prepare --parser`."
    add = add_command(commands, "parser", summary, "train_parser").add_argument
    add("--data", required=True, help="CoNLL-U files to train on", **PATHS)
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--dev", help="to choose the best step on (default: the last 5%% of --data)", **PATHS)
    add("--test", help="to score at the end", **PATHS)
    language = "spaCy's rules for words, used if they fit the treebank (default: en)"
    add("--language", metavar="CODE", help=language)
    add("--epochs", help="default: 10", **COUNT)
    add("--seed", help="default: 0", **COUNT)
    add("--encoding", help=ENCODING_HELP)
    add("--skip_bad", help="skip and count malformed sentences", **SWITCH)
