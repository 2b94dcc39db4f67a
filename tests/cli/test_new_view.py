"""A new way to look inside a model is one file and one line in the table. This is such a file."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from rich.text import Text

from tests.support.models import tiny_model, tiny_run
from tfm.cli.explorer.cursor import cursor_at
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import bar
from tfm.cli.views.table import VIEWS, View
from tfm.model import api

TEXT = "The dog bites"


@dataclass
class Lengths:
    tokens: list[str]
    lengths: np.ndarray

    def data(self):
        return {"lengths": self.lengths}


def stream_lengths(given, settings):
    point = "decoder.0.resid_post"
    stream = given.batch.record([point])[point][0]
    return Lengths(given.prompt.text.labels, stream.norm(dim=-1).numpy())


def slides(result, screen):
    shares = zip(result.tokens, result.lengths / result.lengths.max(), strict=True)
    rows = [[Text(token), bar(share, 20)] for token, share in shares]
    return [Slide("How long each vector is", screen.table([], rows), caption="After block 0.")]


def matrices(result):
    return [Matrix("lengths", result.lengths[None], ["length"], result.tokens)]


@pytest.fixture(params=VIEWS)
def command(request, monkeypatch):
    monkeypatch.setitem(VIEWS[request.param], "lengths", View(stream_lengths, slides, matrices))
    return request.param


def test_the_view_reaches_the_terminal_json_slides_csv_and_a_page(tfm, command, tmp_path):
    arguments = command, tiny_run(tmp_path / "run"), TEXT, "--view", "lengths"
    drawn = tfm(*arguments).out
    assert "How long each vector is" in drawn and "█" * 20 in drawn and "After block 0." in drawn

    model, seen = tiny_model(), []
    ids = torch.tensor([model.tokenizer.encode(TEXT)])
    model.network(ids, hooks={"decoder.0.resid_post": seen.append})
    expected = pytest.approx(seen[0][0].norm(dim=-1).tolist(), abs=1e-5)
    data = json.loads(tfm(*arguments, "--json").out)
    assert (data["view"], data["lengths"]) == ("lengths", expected)

    for suffix in ("svg", "html", "csv"):
        assert tfm(*arguments, "-o", tmp_path / f"toy.{suffix}").code == 0
    for suffix in ("svg", "html"):
        picture = (tmp_path / f"toy.{suffix}").read_text(encoding="utf-8")
        assert 'class="tfm slide"' in picture and "How long each vector is" in picture
    with (tmp_path / "toy.csv").open(encoding="utf-8", newline="") as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == expected


def test_the_view_reaches_a_notebook_and_the_explorer(command):
    explained = getattr(api, command.replace("-", "_"))(tiny_model(), TEXT, view="lengths")
    assert "How long each vector is" in explained._repr_mimebundle_()["image/svg+xml"]
    cursor = cursor_at(explained)
    assert cursor.views[-1] == cursor.explanation().view == "lengths"


@pytest.mark.parametrize("name", VIEWS)
def test_help_names_every_view(tfm, name):
    words = tfm(name, "--help", columns=400).out.replace(",", " ").replace(".", " ").split()
    assert VIEWS[name].keys() - set(words) <= {"ablation"}  # which --ablate stands for
