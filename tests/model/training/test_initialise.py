"""The weights that training starts from."""

import pytest
from torch.nn.functional import cosine_similarity

from tfm.model.config import ModelConfig
from tfm.model.training.initialise import initial_weights


def test_tokens_that_are_spelled_alike_start_alike_and_no_larger():
    spellings = [b" the", b" a", b"the", b"and", b" there", b""]
    config = ModelConfig(len(spellings), 8, 2048, 1, 2, ff_width=8)
    plain, table = (
        initial_weights(config, 0, given)["embedding.tokens.weight"] for given in (None, spellings)
    )
    # Each shared end is 0.6² of a variance of 0.5² + 2 · 0.6².
    alike = cosine_similarity(table[:1], table[1:5]).tolist()
    assert alike == pytest.approx([0.37, 0.37, 0, 0.74], abs=0.07)
    assert table.std().item() == pytest.approx(plain.std().item(), rel=0.05)
