"""From text to vectors: byte-pair encoding, the embedding and positions."""

import itertools
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.embeddings import embed
from tfm.model.exercises.exercise import Attempt, Case, Exercise, case, floats, numbers
from tfm.model.positions import sinusoidal
from tfm.tokenizer.slow_bpe import Pair, Word, count_pairs, merge_pair


def _count_pairs_cases() -> Iterator[Case]:
    yield case("for one word of two tokens", Counter({("a", "t"): 1}))
    yield case("for one word of three tokens", Counter({("c", "a", "t"): 1}))
    yield case("for a word that occurs three times", Counter({("a", "t"): 3}))
    yield case("for a pair that is in two words", Counter({("a", "t"): 3, ("c", "a", "t"): 2}))
    yield case("for a word of one token", Counter({("a",): 5}))
    yield case("for a token that repeats", Counter({("a", "a", "a"): 2}))
    yield case("for longer tokens", Counter({("b", "an", "an", "a"): 2, tuple("nanan"): 7}))


def _count_pairs(wrong: Attempt, words: Counter[Word]) -> Counter[tuple[str, ...] | str] | None:
    counts: Counter[tuple[str, ...] | str] = Counter()
    before: Word = ()
    if "no items" in wrong:
        words = Counter({(left,): 1 for left, _ in words})
    for word, times in words.items():
        pairs = list(itertools.pairwise(before + word))
        if "across words" in wrong:
            before = word[-1:]
        if "every other" in wrong:
            pairs = pairs[::2]
        if "last pair" in wrong:
            pairs = pairs[:-1]
        if "wraps" in wrong:
            pairs.append((word[-1], word[0]))
        for pair in set(pairs) if "once a word" in wrong else pairs:
            key = "".join(pair) if "joined" in wrong else pair
            earlier = 0 if "overwrites" in wrong else counts[key]
            counts[key] = earlier + (1 if "times" in wrong else times)
            if "first pair" in wrong:
                return counts
        if "first word" in wrong:
            break
    return None if "first pair" in wrong else counts


COUNT_PAIRS = Exercise(
    count_pairs,
    """Count how often each two tokens stand side by side.

    A model reads tokens, not letters. Byte-pair encoding (BPE) makes them: it starts from single
    characters, and joins the commonest pair into a new token, again and again. So first, count.

        words     a Counter: for each word, how often the text has it. A word is a tuple of tokens.
        returns   a Counter: for each pair (left, right), how often the text has it

    No pair spans two words. Pairs may overlap: ("a", "a", "a") has ("a", "a") twice.

    >>> count_pairs(Counter({("c", "a", "t"): 2, ("a", "t"): 3}))
    Counter({('a', 't'): 5, ('c', 'a'): 2})
    """,
    hints=(
        "`for word, times in words.items():` gives each word, and how often it occurs.",
        "zip(word, word[1:]) gives each token together with the next one.",
        "Start with pairs = Counter(), and add `times` to pairs[left, right] for each pair.",
    ),
    cases=_count_pairs_cases,
    mistakes={
        "times": "This counts each word once. A word that occurs 3 times adds 3 to its pairs.",
        "first word": "Only the first word is counted. Is `return` inside the loop?",
        "first pair": "Only the first pair is counted. Is `return` inside the loops?",
        "no items": "A loop over `words` gives only the words. words.items() gives each word "
        "with its count.",
        "overwrites": "A pair's count is overwritten, not added to. Use +=.",
        "every other": "This steps two tokens at a time. Each token begins a pair, but the last.",
        "last pair": "The last pair of each word is left out: the loop stops one too early.",
        "across words": "This also pairs a word's last token with the next word's first.",
        "wraps": "This pairs a word's last token with its first: index -1 is the last one.",
        "once a word": "A pair that a word has twice is counted once. Overlapping pairs count too.",
        "joined": "The keys are joined strings. Keep the two tokens apart: (left, right).",
    },
    imitate=_count_pairs,
    returns="a Counter",
    imports=("from collections import Counter",),
    has_gradients=False,
)


def _merge_pair_cases() -> Iterator[Case]:
    yield case("for a word that is the pair", ("a", "t"), ("a", "t"))
    yield case("with a token before the pair", ("c", "a", "t"), ("a", "t"))
    yield case("with a token after the pair", ("a", "t", "e"), ("a", "t"))
    yield case("for a word without the pair", ("t", "a"), ("a", "t"))
    yield case("for a word of one token", ("a",), ("a", "t"))
    yield case("for a word that has the pair twice", tuple("banana"), ("a", "n"))
    yield case("for overlapping pairs", ("a", "a", "a"), ("a", "a"))
    yield case("for two pairs side by side", tuple("aaaaab"), ("a", "a"))
    yield case("for longer tokens", ("th", "e", "t", "he", "th"), ("th", "e"))


def _merge_pair(wrong: Attempt, word: Word, pair: Pair) -> Word:
    if "from the right" in wrong:
        mirrored = merge_pair(tuple(token[::-1] for token in word[::-1]), (pair[1], pair[0]))
        if all(len(token) == 1 for token in pair):
            return tuple(token[::-1] for token in mirrored[::-1])
    merged, at, joined = [], 0, "".join(pair)
    while at < len(word):
        two = word[at : at + 2]
        fits = len(two) == 2 and ("".join(two) == joined if "text" in wrong else two == pair)
        if fits and not ("first only" in wrong and joined in merged):
            merged.append(joined)
            at += 1 if "no skip" in wrong else 2
        else:
            if len(two) == 2 or "last token" not in wrong:
                merged.append(word[at])
            at += 1
    return tuple(merged)


MERGE_PAIR = Exercise(
    merge_pair,
    """Join each occurrence of a pair into one token.

    This is the second half of BPE. The commonest pair becomes a new token, so every word is
    written again with it. Go from left to right, and use no token twice.

        word      a tuple of tokens, which are strings
        pair      (left, right)
        returns   a tuple of tokens

    >>> merge_pair(("b", "a", "n", "a", "n", "a"), ("a", "n"))
    ('b', 'an', 'an', 'a')
    >>> merge_pair(("a", "a", "a"), ("a", "a"))
    ('aa', 'a')
    """,
    hints=(
        "Build a new list, and turn it into a tuple at the end.",
        "Walk along the word with `while i < len(word)`, so that you can move on by one or by two.",
        "If word[i : i + 2] == pair, append left + right and move on by 2. Else append word[i].",
    ),
    cases=_merge_pair_cases,
    mistakes={
        "no skip": "After a merge, the pair's second token is used again. Move on by two. "
        "(In a for loop, changing the loop's variable has no effect.)",
        "last token": "The word's last token is lost, unless it is part of the pair.",
        "first only": "Only the first occurrence of the pair is merged. Merge them all.",
        "from the right": "This merges from the right. In 'aaa', the first two are joined.",
        "text": "This compares the joined text, so ('t', 'he') passes for ('th', 'e'). "
        "Compare the two tokens.",
    },
    imitate=_merge_pair,
    returns="a tuple of strings",
    imports=(),
    has_gradients=False,
)


def _embed_cases() -> Iterator[Case]:
    table = floats([[0, 1], [10, 11], [20, 21]])
    yield case("for two ids", torch.tensor([2, 1]), table)
    yield case("for an id that repeats", torch.tensor([0, 2, 0, 1]), table)
    yield case("for a batch of texts", torch.tensor([[1, 0, 2], [2, 2, 0]]), table)
    yield case("for a larger table", torch.tensor([[6, 0, 3, 3], [1, 5, 2, 4]]), numbers(7, 9))


def _embed(wrong: Attempt, ids: Tensor, table: Tensor) -> Tensor:
    if "from 1" in wrong:
        ids = ids - 1
    if "flat" in wrong:
        ids = ids.flatten()
    rows = table.T[ids] if "columns" in wrong else table[ids]
    return rows * table.size(1) ** 0.5 if "scaled" in wrong else rows


EMBED = Exercise(
    embed,
    """Look up each token's vector.

    A token's id is only a name: 17 is not "more" than 16. So the model keeps a table with one row
    of numbers for each token, and training moves tokens of like meaning close together.

        ids       (...) whole numbers from 0, in any shape; usually (batch, tokens)
        table     (vocabulary, width)
        returns   (..., width): for each id, its row of the table

    >>> embed(torch.tensor([2, 0]), torch.tensor([[0., 1.], [10., 11.], [20., 21.]]))
    tensor([[20., 21.],
            [ 0.,  1.]])
    """,
    hints=("table[2] is the row of token 2.", "An index can be a whole tensor of ids."),
    cases=_embed_cases,
    mistakes={
        "from 1": "This counts ids from 1. Id 0 is the table's first row.",
        "flat": "This flattens the ids, so the texts of a batch run together. Keep their shape.",
        "columns": "This takes the table's columns. A token's vector is a row.",
        "scaled": "This multiplies by √width, as the 2017 paper does. Here, only look up the rows.",
    },
    imitate=_embed,
    returns="(..., width)",
)


def _sinusoidal_cases() -> Iterator[Case]:
    yield case("for one sine and one cosine", torch.tensor([0, 1, 2]), 2)
    yield case("for a width of 4, with a second, slower wave", torch.tensor([0, 1, 2]), 4)
    yield case("for positions that do not start at 0", torch.tensor([5, 30]), 4)
    yield case("for a batch of texts", torch.tensor([[0, 1, 2], [7, 8, 9]]), 4)
    yield case("for a larger width", torch.tensor([[3, 11, 47, 100]]), 12)


def _sinusoidal(wrong: Attempt, positions: Tensor, width: int) -> Tensor:
    if "counted" in wrong:
        positions = torch.arange(positions.size(-1)).expand_as(positions)
    if "from 1" in wrong:
        positions = positions + 1
    even = torch.arange(0, width, 2)
    exponents = even / width * (0.5 if "i" in wrong else 2 if "4i" in wrong else 1)
    periods = (1_000 if "base" in wrong else 10_000) ** exponents
    if "multiplied" in wrong:
        periods = 1 / periods
    angles = wrong.step("the angles, position / 10000^(2i / width)", positions[..., None] / periods)
    late = angles / 10_000 ** (1 / width) if "odd index" in wrong else angles
    waves = [wrong.step("the sines", angles.sin()), wrong.step("the cosines", late.cos())]
    if "swapped" in wrong:
        waves.reverse()
    return torch.cat(waves, dim=-1) if "halves" in wrong else torch.stack(waves, -1).flatten(-2)


SINUSOIDAL = Exercise(
    sinusoidal,
    """Give each position a vector of waves.

    Attention cannot tell the order of tokens, so a vector for its position is added to each. The
    2017 paper uses waves from fast to slow, like the hands of a clock. For i = 0, 1, 2, ...

        angle = position / 10000^(2i / width)
        result[..., 2i] = sin(angle)        result[..., 2i + 1] = cos(angle)

        positions   (...) whole numbers, in any shape; they need not start at 0
        width       an even number
        returns     (..., width)

    >>> sinusoidal(torch.tensor([0, 1]), 4)    # the angles of position 1 are 1 and 1/100
    tensor([[0.0000, 1.0000, 0.0000, 1.0000],
            [0.8415, 0.5403, 0.0100, 0.9999]])
    """,
    hints=(
        "torch.arange(0, width, 2) gives every 2i at once.",
        "positions[..., None] adds a last dimension, so one division gives all the angles.",
        "Make torch.zeros(*positions.shape, width), then fill [..., 0::2] and [..., 1::2].",
    ),
    cases=_sinusoidal_cases,
    mistakes={
        "halves": "All the sines come first, then all the cosines. Here they take turns.",
        "swapped": "The sines and cosines have changed places. Even dimensions hold the sines.",
        "from 1": "This counts positions from 1. Use them as they are given.",
        "counted": "This counts 0, 1, 2, … and ignores the numbers in `positions`.",
        "i": "The exponent is i / width. It should be 2i / width.",
        "4i": "The exponent is doubled twice: range(0, width, 2) already gives 2i.",
        "odd index": "The cosine's exponent is (2i + 1) / width. It shares the sine's angle.",
        "multiplied": "This multiplies the position by 10000^(2i / width). Divide by it.",
        "base": "The base is 1000. It should be 10000.",
    },
    imitate=_sinusoidal,
    returns="(..., width)",
    has_gradients=False,
)

EXERCISES = (COUNT_PAIRS, MERGE_PAIR, EMBED, SINUSOIDAL)
