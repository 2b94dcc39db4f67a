"""Prompt pairs for two tasks whose circuits in GPT-2 are published."""

import json
import random

TEXT = "When John and Mary went to the shops, John gave the bag to"
COMPARE = "When John and Mary went to the shops, Mary gave the bag to"

# Indirect object identification (Wang et al. 2022).
IOI_HEADS = {
    "name mover": {"9.9", "9.6", "10.0"},
    "negative name mover": {"10.7", "11.10"},
    "S-inhibition": {"7.3", "7.9", "8.6", "8.10"},
    "induction": {"5.5", "5.8", "5.9", "6.9"},
    "duplicate token": {"0.1", "0.10", "3.0"},
    "previous token": {"2.2", "4.11"},
}
# Hanna et al. (2023).
GREATER_THAN_HEADS = {"9.1", "8.11", "8.8", "7.10", "6.9", "5.5", "5.1"}

_NAMES = "John Mary Tom Anna James Sarah Paul Laura David Emily Mark Alice Peter Kate Sam Lisa"
_SENTENCES = [
    "When {} and {} went to the {place}, {} gave the {thing} to",
    "After {} and {} left the {place}, {} handed a {thing} to",
    "While {} and {} were working at the {place}, {} passed the {thing} to",
]
_PLACES = "shops park school office station garden house hospital"
_THINGS = "bag book drink ball ring key letter ticket"
_EVENTS = "war reign siege journey dispute famine voyage truce project alliance"


def indirect_object_pairs(count, seed=0):
    """The comparison names the other person as the giver, which swaps the answer."""
    chance, pairs = random.Random(seed), []
    for _ in range(count):
        both, sentence = chance.sample(_NAMES.split(), 2), chance.choice(_SENTENCES)
        giver, receiver = chance.sample(both, 2)
        words = {"place": chance.choice(_PLACES.split()), "thing": chance.choice(_THINGS.split())}
        text, compare = (sentence.format(*both, name, **words) for name in (giver, receiver))
        pairs.append({"text": text, "answer": receiver, "versus": giver, "compare": compare})
    return pairs


def greater_than_pairs(tokenizer, count, seed=0):
    """A later year against an earlier one. The comparison starts in 01, so both would do."""
    chance, pairs = random.Random(seed), []
    while len(pairs) < count:
        century, year, gap = chance.randint(11, 17), chance.randint(20, 80), chance.randint(2, 9)
        sentence = "The {} lasted from the year {}{:02} to the year {}"
        event = chance.choice(_EVENTS.split())
        text, compare = (sentence.format(event, century, start, century) for start in (year, 1))
        # As in the paper, only years that are two tokens of two digits each.
        years = [tokenizer.labels(tokenizer.encode(f" {century}{y:02}")) for y in (year, 1)]
        if all(len(labels) == 2 and len(labels[1]) == 2 for labels in years):
            answers = {"answer": str(year + gap), "versus": str(year - gap)}
            pairs.append({"text": text, **answers, "compare": compare})
    return pairs


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")
    return path
