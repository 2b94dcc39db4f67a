"""What the tests of explain-attention share."""

import json

from rich.cells import cell_len

from tests.support.models import tiny_run
from tfm.cli.views.table import ATTENTION_VIEWS

ARCHITECTURES = ("decoder", "encoder", "encoder-decoder")
VIEWS = [name for name in ATTENTION_VIEWS if name not in ("history", "ablation")]  # need no more
SENTENCE = "The grass was tall and it needed cutting, but it would not start."


def make_runs(folder, context=400):
    """A tiny run of each architecture."""
    return {
        name: tiny_run(folder / name, architecture=name, context=context) for name in ARCHITECTURES
    }


def explain(tfm, *arguments, **options):
    result = tfm("explain-attention", *arguments, **options)
    assert result.code == 0, result.err
    return result.out


def explain_json(tfm, *arguments, **options):
    return json.loads(explain(tfm, *arguments, "--json", **options))


def widest(text):
    return max(map(cell_len, text.split("\n")))


def prose(text):
    """Without the line breaks, which depend on the width."""
    return " ".join(text.split())
