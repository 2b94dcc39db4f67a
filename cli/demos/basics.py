"""The two first tours: from a text to a model that writes, and from pairs to a translator."""

from tfm.cli.demos.data import date_pairs, python_documentation
from tfm.cli.demos.tour import Tour, flags
from tfm.cli.views import theme

_TIME = "40s"  # which leaves the rest of a minute for the other steps


def text_tour(tour: Tour) -> None:
    tour.claim()
    run, tokenizer = tour.run, tour.data_path("tokenizer.json")
    text = tour.write("manual.txt", python_documentation())
    sentence = "If the object has no such attribute, it raises an exception."
    tour.step(
        "Learn a vocabulary from Python's own manual",
        *("tokenize", text, "-o", tokenizer, "--vocab-size", 1024),
    )
    tour.step(
        "Cut a sentence into tokens", "tokenize", "--tokenizer", tokenizer, "--text", sentence
    )
    tour.step(
        "Train a Transformer to predict the next token",
        *("train", text, "--tokenizer", tokenizer, "-o", run, *flags(tour.budget(time=_TIME))),
    )
    tour.step("Let it write", "generate", run, "A function", "--max-tokens", 80, "--seed", 1)
    tour.step("See where its attention goes", "explain-attention", run, sentence)
    _end(tour)


def dates_tour(tour: Tour) -> None:
    tour.claim()
    run, tables = tour.run, date_pairs(20_000, 1_000)
    train, unseen = tour.write("train.tsv", tables[0]), tour.write("unseen.tsv", tables[1])
    tour.step(
        "Train an encoder-decoder on dates, one character to a token",
        *("train", "--pairs", train, "-o", run, *flags(tour.budget(time=_TIME))),
        *("--vocab-size", 257),
    )
    tour.step("Let it rewrite a date that it has never seen", "generate", run, "3 March 1999")
    tour.step("Score it on a thousand more", "evaluate", run, "--pairs", unseen)
    tour.step("See where it looks as it writes", "explain-attention", run, "3 March 1999")
    _end(tour)


def _end(tour: Tour) -> None:
    tour.say("That was all of it.", theme.GOOD)
    tour.end("Or watch a head form", ["demo", "--task", "induction"])
    tour.end("Now with a text of your own", ["train", "book.txt", "-o", "book"])
