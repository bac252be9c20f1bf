from tests.jobs.conftest import dehaze  # noqa: F401
