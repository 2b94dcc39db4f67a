import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pretrained import BERT, GPT2, SMOL, pretrained_folder
from tests.support.texts import ENGLISH, FAMILIES, scramble, small_tokenizer
from tfm.tokenizer.batches import stream_ids
from tfm.tokenizer.chunks import Chunk, cut
from tfm.tokenizer.tokenizer import Tokenizer

HARD_TEXTS = {
    "prose": ENGLISH * 40,
    "paragraphs": scramble([".\n\n", " the", "\n", "  ", "man", "'s", "\n\t"], 3000),
    "dna": scramble("ACGT", 6000),
    "one letter": "a" * 6001,
    "spaces": "x" + " " * 6000 + "y",
    "digits": scramble("0123456789", 6000),
    "chinese": scramble("天地玄黄宇宙", 5000),
    "emoji": scramble("😀🎉", 3000),
}


def in_pieces(tokenizer, text, chunk_size, piece_size):
    chunks = [Chunk(text[at : at + chunk_size]) for at in range(0, len(text), chunk_size)]
    return [id for ids in stream_ids(tokenizer, chunks, piece_size) for id in ids]


# SentencePiece puts a space before any text, so no cut in an endless run of them is exact.
@pytest.mark.parametrize(
    ("family", "name"),
    [
        (family, name)
        for family in ("ours", "llama3", "sentencepiece")
        for name in HARD_TEXTS
        if (family, name) != ("sentencepiece", "spaces")
    ],
)
def test_pieces_give_the_ids_of_the_whole(family, name):
    tokenizer, text = small_tokenizer(family), HARD_TEXTS[name]
    assert (
        in_pieces(tokenizer, text, 333, 700)
        == tokenizer.backend.encode(text, None, False, False).ids
    )


@pytest.mark.parametrize("family", FAMILIES)
@given(
    parts=st.lists(
        st.text(max_size=8) | st.sampled_from([" ", "\n", "'s", "the", "12"]), min_size=1
    ),
    chunk_size=st.integers(1, 3000),
    piece_size=st.integers(200, 600),
)
def test_chunked_equals_whole(family, parts, chunk_size, piece_size):
    tokenizer = small_tokenizer(family)
    text = (("".join(parts) + " x") * 1500)[:3000]
    assert in_pieces(tokenizer, text, chunk_size, piece_size) == tokenizer.encode(text)


@pytest.mark.pretrained
@pytest.mark.parametrize("model", [GPT2, SMOL, BERT])
def test_public_tokenizers_give_the_ids_of_the_whole(model):
    tokenizer = Tokenizer.from_file(pretrained_folder(model, weights=False) / "tokenizer.json")
    for name in ["prose", "paragraphs", "chinese"] if model == BERT else HARD_TEXTS:
        text = HARD_TEXTS[name]
        assert in_pieces(tokenizer, text, 333, 700) == tokenizer.locate(text).ids, name


def test_an_endless_unknown_word_is_still_cut():
    tokenizer = small_tokenizer("wordpiece")
    ids = in_pieces(tokenizer, HARD_TEXTS["dna"], 100, 1000)
    assert set(tokenizer.labels(ids)) == {"[UNK]"}
    assert ids == in_pieces(tokenizer, HARD_TEXTS["dna"], 5000, 1000)


def test_documents_are_parted_by_the_end_of_text():
    tokenizer = small_tokenizer()
    (ids,) = stream_ids(tokenizer, [Chunk("the gr"), Chunk("ass", True), Chunk("man")])
    assert ids == [*tokenizer.encode("the grass"), 0, *tokenizer.encode("man")]


@given(st.lists(st.text("ab \n，", max_size=30)), st.integers(1, 20))
def test_cutting_ignores_how_the_text_arrived(blocks, size):
    pieces = list(cut(blocks, size))
    assert pieces == list(cut(["".join(blocks)], size))
    assert "".join(pieces) == "".join(blocks)
    assert all(0 < len(piece) <= size for piece in pieces)
