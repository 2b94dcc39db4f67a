"""The split, the teacher, the first head and the confusion matrix, each on its own."""

import collections

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer

from tests.support.labels import labelled_rows
from tests.support.models import tiny_network
from tfm.cli.views.confusion import confusion
from tfm.cli.views.screen import Screen
from tfm.model.data.labels import Labelled, stratified_split
from tfm.model.data.labels_batches import LabelledExamples, labels_of
from tfm.model.evaluation.scores import Scores
from tfm.model.objectives.support import labels_head
from tfm.model.objectives.support.labels_teacher import Teacher, with_altered_rows


def examples(count=90, seed=0):
    """Rows of random tokens from 10 to 49, among which token 1, 2 or 3 gives the label."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        ids = [0, *random.integers(10, 50, random.integers(2, 6)).tolist(), 1 + number % 3]
        rows.append(([*ids, number % 3], [*(False for _ in ids), True]))
    return LabelledExamples.of(rows)


def everything(data):
    return data.padded(np.arange(len(data)))


def test_the_split_keeps_shares_and_copies_together():
    rows = [Labelled(text, None, label, "") for text, label in labelled_rows(600)]
    copies = [row._replace(text=f"{row.text.upper()}!") for row in rows[:300]]
    train, valid = stratified_split([*rows, *copies, Labelled("alone", None, "rare", "")])
    texts = [{row.text.lower().rstrip("!") for row in side} for side in (train, valid)]
    assert not texts[0] & texts[1]
    assert len(train) + len(valid) == 901
    sizes = collections.Counter(row.label for row in valid if row.text.islower())
    assert sizes == pytest.approx({"good": 60, "bad": 40, "so-so": 20}, abs=1.5)


def test_the_teacher_reads_scikit_learns_tf_idf():
    data = examples()
    teacher, texts = Teacher(data, 3), [data.row(n)[0][:-1] for n in range(len(data))]
    places, values = teacher._features(everything(data))
    ours = torch.zeros(len(data), len(teacher.ngrams)).scatter_add(1, places, values)
    theirs = TfidfVectorizer(
        ngram_range=(1, 2), binary=True, smooth_idf=False, token_pattern=r"\d+"
    ).fit_transform([" ".join(map(str, ids)) for ids in texts])
    np.testing.assert_allclose(ours @ ours.T, (theirs @ theirs.T).toarray(), atol=1e-5)
    new = everything(examples(seed=1))
    assert (teacher(new).argmax(dim=-1) == labels_of(new)).float().mean() > 0.9


def test_only_the_marked_rows_are_altered():
    batch = everything(examples())
    altered = with_altered_rows(batch, 50, np.random.default_rng(0))
    differs = ((altered.ids != batch.ids) & batch.attention_mask).any(dim=1)
    assert 30 < differs.sum() < 75
    assert not (differs & ~altered.extras["is_altered"][:, 0]).any()
    assert altered.ids[:, 0].eq(0).all()


def test_the_first_head_is_linear_discriminant_analysis(monkeypatch):
    monkeypatch.setattr(labels_head, "_SHRINKAGE", 0.0)
    random, labels = torch.Generator().manual_seed(0), torch.arange(60) % 3
    features = torch.randn(60, 5, generator=random).double() * torch.arange(1, 6) + labels[:, None]
    weight, bias = labels_head.discriminant(features, labels, 3)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(features, labels).predict_proba(features)
    np.testing.assert_allclose((features @ weight.T + bias).softmax(dim=-1), theirs, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "decoder", "pooling": "last"},
        {"architecture": "encoder", "pooling": "last", "prediction_layer": True},
    ],
)
def test_the_first_head_is_right_before_any_step(settings):
    network = tiny_network(output_head="classifier", labels=("a", "b", "c"), width=32, **settings)
    labels_head.start_from_class_means(network, examples(), tokens=1000)
    new = everything(examples(seed=1))
    said = network(new.ids, new.attention_mask).argmax(dim=-1)
    assert (said == labels_of(new)).float().mean() > 0.9


@pytest.mark.parametrize("width", [60, 80, 120])
def test_of_77_classes_the_matrix_shows_those_that_are_mixed_up(width):
    counts = 40 * np.eye(77, dtype=int)
    counts[70, 3], counts[50, 51] = 17, 9
    labels = [f"{number}_is_a_class_with_a_rather_long_name" for number in range(77)]
    details = {"confusion": counts.tolist(), "labels": labels, "errors": []}
    lines = [line.plain for line in confusion(Screen(width), Scores("", [], "", details), None)]
    assert max(map(len, lines)) <= width
    (row,) = (line for line in lines if "70_is" in line)
    assert row.split()[2:4] == ["17", "40"]
    assert row.endswith("70%")  # 40 of 57
    assert not any("10_is" in line for line in lines)
