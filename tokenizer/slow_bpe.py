"""Byte-pair encoding written out, to be read. `bpe.train_bpe` learns the same merges, fast.

1. Split the text into words, and spell each word as single bytes.
2. Count every pair of neighbouring tokens.
3. Join the commonest pair into a new token, everywhere, and go back to step 2.

This version counts all pairs again for each merge. The fast one updates only the counts that a
merge changes.
"""

import itertools
from collections import Counter

from tokenizers.pre_tokenizers import ByteLevel

from tfm.tokenizer.common.replaceable import replaceable

Pair = tuple[str, str]
Word = tuple[str, ...]  # its tokens


def learn_merges(text: str, count: int) -> list[Pair]:
    """The first `count` merges, or fewer if every word becomes one token.

    Each byte is spelled as one printable character, as in tokenizer.json: a space is "Ġ".

    >>> learn_merges("low lower lowest", 3)
    [('l', 'o'), ('lo', 'w'), ('Ġ', 'low')]
    """
    split = ByteLevel(add_prefix_space=False).pre_tokenize_str(text)  # GPT-2's word pattern
    words = Counter(tuple(word) for word, _ in split)
    ids = {token: id for id, token in enumerate(sorted(ByteLevel.alphabet()))}  # the 256 bytes
    merges: list[Pair] = []
    while len(merges) < count and (pairs := count_pairs(words)):
        # The commonest pair wins. In a tie, the one whose tokens have the lowest ids does.
        best = min(pairs, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
        merges.append(best)
        ids.setdefault(best[0] + best[1], len(ids))
        words = Counter({merge_pair(word, best): times for word, times in words.items()})
    return merges


@replaceable
def count_pairs(words: Counter[Word]) -> Counter[Pair]:
    """How often each two tokens stand side by side within a word."""
    pairs: Counter[Pair] = Counter()
    for word, times in words.items():
        for pair in itertools.pairwise(word):
            pairs[pair] += times
    return pairs


@replaceable
def merge_pair(word: Word, pair: Pair) -> Word:
    """The word with each occurrence of the pair as one token, going from left to right.

    >>> merge_pair(("b", "a", "n", "a", "n", "a"), ("a", "n"))
    ('b', 'an', 'an', 'a')
    """
    merged: list[str] = []
    for token in word:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return tuple(merged)
