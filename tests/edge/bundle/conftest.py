from tests.deploy.conftest import write_line  # noqa: F401
