import pytest

pytest.register_assert_rewrite("tests.sandboxes.contract")


@pytest.fixture(scope="session")
def small_root(tmp_path_factory):
    from tests.sandboxes.roots import write_root

    return write_root(tmp_path_factory.mktemp("root"))
