from hypothesis import given
from hypothesis import strategies as st

from longrein.core.tokens import as_tokens
from longrein.learner.tree import TokenTree

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256, 70000]), min_size=1, max_size=12), min_size=1, max_size=12)


@given(sequences)
def test_each_prefix_is_one_node_and_each_sequence_a_path(rows):
    tree = TokenTree.of([as_tokens(row) for row in rows])
    assert len(tree) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert [tree.tokens[tree.path(end)].tolist() for end in tree.ends] == rows


@given(sequences, st.integers(1, 20))
def test_runs_cover_the_tree_within_the_budget_and_have_one_path_as_context(rows, budget):
    tree = TokenTree.of([as_tokens(row) for row in rows])
    runs = tree.split(budget)
    assert [node for run in runs for node in run] == list(range(len(tree)))
    for run in runs:
        assert 0 < len(run) <= budget
        assert {above for node in run for above in tree.path(node)} == {*tree.path(run.start), *run}
        for branch in tree.branches(run):
            assert tree.path(branch[-1])[-len(branch) :].tolist() == list(branch)


def test_turns_that_continue_each_other_are_one_branch():
    tree = TokenTree.of([as_tokens(range(end)) for end in (9, 3, 6)])
    assert tree.branches(range(len(tree))) == [range(9)]
