import pytest
import torch

from tests.support.models import tiny_model
from tests.support.pretrained import BERT, pretrained_folder, pretrained_model, reference_model
from tfm.model.inference.generate import fill_blanks


@torch.no_grad()
def test_each_blank_gets_the_probabilities_at_its_own_position():
    model = tiny_model(architecture="encoder")
    encode, mask = model.tokenizer.encode, model.tokenizer.specials.mask
    ids = [*encode("The"), mask, *encode(" was"), mask]
    expected = model.network(torch.tensor([ids]))[0, torch.tensor(ids) == mask].softmax(-1)
    filled = fill_blanks(model, "The [MASK] was [MASK]", top=3)
    for guesses, row in zip(filled.blanks, expected, strict=True):
        found = [guess.probability for guess in guesses]
        assert found == pytest.approx([row[guess.id].item() for guess in guesses], abs=1e-6)
        assert found == pytest.approx(row[2:].topk(3).values.tolist(), abs=1e-6)  # no specials


def test_blanks_in_a_long_text_see_what_is_around_them():
    model, notices = tiny_model(architecture="encoder", context=8), []
    filled = fill_blanks(model, "[MASK]" + "0123456789" * 3 + "[MASK]", notify=notices.append)
    near = [fill_blanks(model, text).blanks[0] for text in ("[MASK]0123456", "3456789[MASK]")]
    assert filled.blanks == near
    assert "each blank sees the 8 around it" in notices[0]


@pytest.mark.pretrained
@torch.no_grad()
def test_bert_guesses_as_in_transformers():
    text = "She wore a beautiful [MASK] to the party."
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(
        pretrained_folder(BERT)
    )
    best = (
        reference_model(BERT)(**theirs(text, return_tensors="pt")).logits[0, 5].softmax(0).topk(5)
    )
    (guesses,) = fill_blanks(pretrained_model(BERT), text).blanks
    assert [guess.word for guess in guesses] == theirs.convert_ids_to_tokens(best.indices)
    assert [guess.probability for guess in guesses] == pytest.approx(best.values.tolist(), abs=1e-4)
