"""Causal tracing, against one whole pass of transformers' model for each restored state."""

import contextlib
import dataclasses
import json

import numpy as np
import pytest
import torch
from rich.cells import cell_len

from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.explaining import prose
from tests.support.models import tiny_model, tiny_run
from tests.support.pretrained import GPT2, load_reference, pretrained_model, reference_model
from tfm.cli.explorer.cursor import cursor_at
from tfm.cli.views.prediction import tracing as drawing
from tfm.cli.views.report import stacked
from tfm.cli.views.screen import Screen
from tfm.model import api
from tfm.model.inspection.prediction import tracing, tracing_facts

TEXT, SUBJECT = "The old mower bites the", "old mower"
KINDS = ("residual", "mlp", "attention")
# The blocks, and in a block the modules whose outputs are the MLP's and attention's.
LAYOUTS = {
    "gpt2": ("transformer.h", "mlp", "attn.c_proj"),
    "llama": ("model.layers", "mlp", "self_attn.o_proj"),
    "gpt_neox": ("gpt_neox.layers", "mlp", "attention.dense"),
    "bert": ("bert.encoder.layer", "output.dense", "attention.output.dense"),
    "t5": ("encoder.block", "layer.1.DenseReluDense", "layer.0.SelfAttention.o"),
}


class Referee:
    def __init__(self, model, found, extra=()):
        """The `extra` ids are an answer's first tokens."""
        blocks, *inner = LAYOUTS[model.config.model_type]
        self.model, self.prompt, self.answer = model, found.case.prompt, found.answer.ids
        self.modules = {
            kind: [block.get_submodule(name) for block in model.get_submodule(blocks)]
            for kind, name in zip(KINDS, ["", *inner], strict=True)
        }
        table, subject = (
            model.get_input_embeddings().weight.detach(),
            found.data["tracing"]["subject"],
        )
        self.real = table[[*self.prompt.text.ids, *extra]].repeat(10, 1, 1)
        self.noisy, random = self.real.clone(), torch.Generator().manual_seed(0)
        noise = torch.randn(10, len(subject), table.size(1), generator=random)
        self.noisy[:, subject] += 3 * table.std() * noise
        self.clean = {}
        every = [module for modules in self.modules.values() for module in modules]
        self.run(self.real, every, self.clean.__setitem__)

    @torch.no_grad()
    def run(self, embeddings, modules=(), change=None):
        def hook(module, _, output):
            change(module, output[0] if isinstance(output, tuple) else output)

        target = self.prompt.target
        others = {"decoder_input_ids": torch.tensor([target.ids] * 10)} if target else {}
        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(hook))
            logits = self.model(inputs_embeds=embeddings, **others).logits
        chances = logits[:, self.prompt.place :].softmax(dim=-1)
        return float(chances[:, range(len(self.answer)), self.answer].prod(dim=1).mean())

    def restored(self, kind, layer, position, window):
        size = 1 if kind == "residual" else window
        modules = self.modules[kind][max(0, layer - size // 2) : layer + (size + 1) // 2]

        def restore(module, output):
            output[:, position] = self.clean[module][:, position]

        return self.run(self.noisy, modules, restore)


def assert_equal_maps(found, referee):
    data = found.data["tracing"]
    assert data["clean"] == pytest.approx(referee.run(referee.real), rel=1e-3)
    assert data["corrupted"] == pytest.approx(referee.run(referee.noisy), rel=1e-3)
    layers, positions = range(len(referee.modules["mlp"])), range(len(found.case.prompt.text))
    for kind in KINDS:
        expected = [
            [referee.restored(kind, x, i, data["window"]) for i in positions] for x in layers
        ]
        np.testing.assert_allclose(data[kind], expected, rtol=1e-3)
        assert np.ptp(expected) > 0.02 * np.mean(expected)


@pytest.fixture
def any_answer(monkeypatch):
    """A model with random weights knows nothing."""
    monkeypatch.setattr(tracing_facts, "KNOWN_FROM", 0)


@pytest.mark.parametrize("family", LAYOUTS)
def test_every_state_equals_hooks_on_transformers(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, pad_token_id=0)
    text = TEXT + " [MASK] and" if family == "bert" else TEXT
    found = api.explain_prediction(api.load(folder, "cpu"), text, subject=SUBJECT)
    assert_equal_maps(found, Referee(load_reference(folder), found))


def test_windows_of_layers_and_an_answer_of_two_tokens(tmp_path, any_answer, monkeypatch):
    monkeypatch.setattr(tracing, "WINDOW", 3 / 4)
    folder = tiny_checkpoint(tmp_path, "gpt2", num_hidden_layers=4)
    model = api.load(folder, "cpu")
    found = api.explain_prediction(model, "The dog bites", subject="dog", answer=" the man")
    assert found.data["tracing"]["window"] == 3 and len(found.answer.ids) == 2
    assert_equal_maps(found, Referee(load_reference(folder), found, found.answer.ids[:1]))


@pytest.mark.parametrize(
    ("settings", "text", "answer"),
    [
        ({"positions": "rotary"}, "The dog", None),
        ({"mixer": "lstm"}, "The dog", None),
        ({"causal_mask": False}, "The dog", " the man"),
        ({"architecture": "encoder"}, "The [MASK] dog", " the man"),
        ({"architecture": "encoder-decoder"}, "The dog", " the man"),
        (
            {"architecture": "encoder", "pooling": "mean"}
            | {"output_head": "classifier", "labels": ("good", "bad")},
            "The dog",
            None,
        ),
    ],
)
def test_without_noise_every_state_gives_the_clean_answer(
    any_answer, monkeypatch, settings, text, answer
):
    monkeypatch.setattr(tracing, "NOISE", 0)
    found = api.explain_prediction(tiny_model(**settings), text, subject="dog", answer=answer)
    for key in ("corrupted", *KINDS):
        np.testing.assert_allclose(found.data["tracing"][key], found.answer.probability, rtol=1e-3)
    assert "nothing to" in found._repr_mimebundle_()["image/svg+xml"]


@pytest.mark.parametrize(
    ("text", "subject", "spelled"),
    [
        ("The old mower bites", " OLD  Mower ", " old mower"),
        ("mowers and a mower bite", "mower", " mower"),
        ("Café Zoë is", "zoë", " Zoë"),
        ("It needed the mowers", "mower", " mower"),
    ],
)
def test_the_subject_is_found_as_people_type_it(text, subject, spelled):
    case = api.explain_prediction(tiny_model(), text, view="next").case
    span = tracing_facts.find_subject(case, subject, print)
    assert "".join(case.prompt.text.spellings[i] for i in span).strip() == spelled.strip()
    assert span[0] > 0


def test_a_classifier_that_takes_the_mean_has_no_place_of_prediction():
    labels = {"output_head": "classifier", "labels": ("good", "bad")}
    model = tiny_model(architecture="encoder", pooling="mean", **labels)
    rows = [{"text": TEXT, "subject": subject} for subject in ("old", "mower")]
    data = api.explain_prediction(model, input=rows, view="tracing").data["tracing"]
    assert "other tokens" in data["columns"] and "prediction" not in data["columns"]


def test_a_file_is_averaged_over_groups_of_tokens(tfm, tmp_path):
    run, file = tiny_run(tmp_path / "run"), tmp_path / "facts.csv"
    facts = {"The dog bites the man": "The dog", "A man is": "man"}
    rows = "".join(f"{text},{subject},\n" for text, subject in facts.items())
    file.write_text(f"Text,Subject,Answer\n{rows}The dog,dog,tall old\n")
    result = tfm("explain-prediction", run, "--input", file, "--view", "tracing", "--json")
    data, spread = (json.loads(result.out)[key] for key in ("tracing", "spread"))
    assert "1 of 3 facts" in prose(result.err) and data["unknown"][0]["subject"] == "dog"
    alone = [
        api.explain_prediction(tiny_model(), text, subject=subject).data["tracing"]
        for text, subject in facts.items()
    ]
    at = data["columns"].index("last subject token")
    for kind in KINDS:
        values = np.array([np.array(x[kind])[:, x["subject"][-1]] for x in alone])
        gains = values - [[x["corrupted"]] for x in alone]
        np.testing.assert_allclose(np.array(data[kind])[:, at], values.mean(axis=0), rtol=1e-4)
        found = [row[at] for row in spread["tracing"][kind]]
        np.testing.assert_allclose(found, gains.std(axis=0, ddof=1), atol=1e-7)


@pytest.mark.parametrize(("through", "verdict"), [("mlp", "appears"), ("attention", "does not")])
@pytest.mark.parametrize("width", [40, 80])
def test_the_early_site_needs_the_mlps(through, verdict, width):
    found = api.explain_prediction(tiny_model(), "The dog bites the man", subject="The dog").result
    fact = found.traces[0].fact
    answer = dataclasses.replace(fact.case.answer, probability=0.9)
    fact = dataclasses.replace(fact, case=dataclasses.replace(fact.case, answer=answer))
    maps = {kind: np.full((4, len(fact.case.prompt.text)), 0.1) for kind in KINDS}
    maps["residual"][1, fact.subject[-1]], maps[through][1, fact.subject[-1]] = 0.5, 0.3
    made = tracing.Tracing([tracing.Trace(fact, 0.1, maps)] * 2, [], 1)
    screen = Screen(width)
    lines = [line.plain for line in stacked(drawing.slides(made, screen), screen)]
    assert f"early site {verdict}" in prose(" ".join(lines))
    assert "last subject token: 50% in layer 1" in prose(" ".join(lines))
    assert max(map(cell_len, lines)) <= width


def test_the_terminal_slides_and_the_explorer(tfm, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama")
    arguments = "explain-prediction", folder, TEXT, "--subject", SUBJECT
    drawn = tfm(*arguments).out
    assert 'Noise on "old mower"' in drawn and drawn.count("mower*") == 3
    assert "positions fit" not in prose(drawn)  # "The" is not traced, which is no lack of room
    assert tfm(*arguments).out == drawn != tfm(*arguments, "--seed", "1").out
    for suffix in ("svg", "html", "csv"):
        assert tfm(*arguments, "-o", tmp_path / f"tracing.{suffix}").code == 0
    assert "attention" in (tmp_path / "tracing.csv").read_text(encoding="utf-8")
    cursor = cursor_at(api.explain_prediction(api.load(folder, "cpu"), TEXT, subject=SUBJECT))
    assert cursor.explanation().view == "tracing" and "words" in cursor.views


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--view", "tracing"], "--subject"),
        (["--subject", "cat"], '"cat" is not in the text'),
        (["--subject", SUBJECT, "--view", "lens"], "--view tracing"),
        (["--subject", SUBJECT, "--answer", "tall grass"], "does not know this fact"),
    ],
)
def test_refusals(tfm, tmp_path, flags, said):
    result = tfm("explain-prediction", tiny_run(tmp_path / "run"), TEXT, *flags)
    assert said in prose(refusal(result, 2))


@pytest.mark.slow
@pytest.mark.pretrained
def test_gpt2():
    model = pretrained_model(GPT2)
    with pytest.raises(api.UsageError, match=r'"Seattle" 0\.3%'):
        text = "The Space Needle is located in the city of"
        api.explain_prediction(model, text, subject="The Space Needle", answer="Seattle")
    found = api.explain_prediction(model, "Tiger Woods plays", subject="Woods")
    referee, data = Referee(reference_model(GPT2), found), found.data["tracing"]
    for kind, layer, position in [("residual", 3, 2), ("mlp", 1, 2), ("attention", 9, 3)]:
        expected = referee.restored(kind, layer, position, 3)
        assert data[kind][layer][position] == pytest.approx(expected, rel=1e-3)
