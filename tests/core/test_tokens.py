import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from longrein.core.tokens import Prefixes, as_tokens


@given(st.lists(st.lists(st.integers(0, 1), max_size=8), max_size=40))
def test_what_is_held_never_changes(rows):
    prefixes = Prefixes()
    assert [held.tolist() for held in [prefixes.hold(as_tokens(row)) for row in rows]] == rows


def test_a_growing_history_takes_memory_by_its_length():
    prefixes = Prefixes()
    held = [prefixes.hold(np.arange(length, dtype=np.int32)) for length in range(10, 10_001, 10)]
    assert sum({id(tokens.base): tokens.base.size for tokens in held}.values()) < 5 * 10_000
