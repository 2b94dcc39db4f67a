import difflib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfm.model.inference.novelty import longest_shared_run

TOKENS = st.sampled_from([0, 1, 65_535])


@given(st.lists(TOKENS, max_size=20), st.lists(TOKENS, max_size=60), st.integers(1, 70))
def test_the_longest_run_is_that_of_difflib_however_the_corpus_is_cut(ids, corpus, chunk):
    start, length = longest_shared_run(ids, np.array(corpus, dtype=np.uint16), chunk)
    assert length == difflib.SequenceMatcher(None, ids, corpus, False).find_longest_match().size
    run = ids[start : start + length]
    assert any(corpus[at : at + length] == run for at in range(len(corpus) + 1))
