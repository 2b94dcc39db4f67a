"""Telling a list of names, words or titles, one on each line, from prose, verse and code."""

import itertools
import re
import statistics
from collections.abc import Sequence

from tfm.tokenizer.readers.fields import WORD

JUDGED_LINES = 20_000  # enough to get past any table of contents
_FEWEST_ITEMS = 10  # different ones: fewer are too few to judge, and too few to learn from
_LONG_LIST = 100  # items; a poem or a song with as many lines has stanzas or a refrain
_LONGEST_USUAL_ITEM = 80  # characters; nine items in ten are shorter than a line of a page
_CODE = re.compile(
    r"[{}=;<>\\|$\t\n]|\w[(\[]|\w_\w+ | --?[a-z]"  # symbols, calls, variables and flags
    r"|^(?:[#(]|//|/\*|--|[a-z_]+: |(?:import|mov|jmp) \w)"  # comments, settings and keywords
)
_PAUSE = re.compile(r"""[,;:，、；：—–-]['"’”)]*$""")  # the sentence goes on in the next line
_STOP = re.compile(r"""[.!?。！？।…]['"’”)]*$""")
_ENGLISH = re.compile(r"(?i)\b(?:the|of|in|for|to|and|with|on)\b")
# Verse speaks in pronouns, and its lines carry on from one another.
_SPOKEN = re.compile(
    r"(?i)\b(?:i|you|he|she|we|they|me|my|thy|thou|his|her|our|was|were)\b"
    r"|^(?:and|but|or|nor|of|in|with|to|that|as|like|from|through|into|where|while|till)\b"
    r"|\b(?:the|a|of|and)$"
)


def are_items(lines: Sequence[str]) -> bool:
    """Whether these lines are separate items.

    A wrong "yes" would cut a book into lines, so every sign of running text counts against it.

    >>> are_items([f"Street {number}" for number in range(30)])
    True
    >>> are_items(["The tide comes in, the tide goes out,", "And no one sees the shore."] * 15)
    False
    """
    items = [line.strip()[:200] for line in lines if line.strip()]
    if len(set(items)) < _FEWEST_ITEMS:
        return False

    def share(pattern: re.Pattern[str]) -> float:
        return sum(pattern.search(item) is not None for item in items) / len(items)

    words = [WORD.findall(item) for item in items]
    lengths = sorted(map(len, items))
    indented = sum(line[0].isspace() for line in lines if line.strip()) / len(items)
    is_code = 0.2 < indented < 0.95 or share(_CODE) > 0.1
    is_prose = lengths[len(items) * 9 // 10] > _LONGEST_USUAL_ITEM or _is_wrapped(lengths)
    if is_code or is_prose or share(_PAUSE) > 0.05 or _has_stanzas(lines, words):
        return False
    if _is_title_case(words):
        return share(_STOP) < 0.6  # "Help!" and "Acme Ltd." are items
    if share(_STOP) > 0.2:
        return False
    if _is_sorted(items):
        return True
    # What is left may still be verse with no punctuation. That has a metre, and so even lines.
    usual_words = statistics.median(map(len, words))
    unevenness = statistics.pstdev(lengths) / statistics.mean(lengths)
    are_headlines = unevenness > 0.25 and share(_ENGLISH) > 0.3
    is_long_list = len(set(items)) >= max(_LONG_LIST, 0.9 * len(lines))
    are_titles = is_long_list and unevenness > 0.3 and usual_words <= 5
    return share(_SPOKEN) < 0.15 and (usual_words <= 2 or are_headlines or are_titles)


def _has_stanzas(lines: Sequence[str], words: Sequence[Sequence[str]]) -> bool:
    """Blank lines between groups of lines. A double-spaced list has no groups."""
    groups = [len(list(run)) for filled, run in itertools.groupby(lines, _is_filled) if filled]
    # Single words in larger groups are a list in sections, such as one for each letter.
    longest = 5 if statistics.mean(map(len, words)) < 1.2 else 30
    return len(groups) > 2 and 1.2 < statistics.mean(groups) < longest


def _is_filled(line: str) -> bool:
    return bool(line.strip())


def _is_wrapped(lengths: Sequence[int]) -> bool:
    """Whether most lines reach one margin, as wrapped text and DNA do. `lengths` is sorted."""
    middle, margin = lengths[len(lengths) // 2], lengths[len(lengths) * 9 // 10]
    return middle >= 40 and middle >= 0.85 * margin


def _is_title_case(words: Sequence[Sequence[str]]) -> bool:
    later = [word for line in words for word in line[1:] if len(word) > 3 and word[0].isalpha()]
    capitalised = sum(word[0].isupper() and not word.isupper() for word in later)
    return capitalised > max(0.7 * len(later), len(words) / 4)


def _is_sorted(items: Sequence[str]) -> bool:
    pairs = list(itertools.pairwise(item.casefold() for item in items))
    return sum(before < after for before, after in pairs) > 0.9 * len(pairs)
