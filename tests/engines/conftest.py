from tests.cli.conftest import project  # noqa: F401
