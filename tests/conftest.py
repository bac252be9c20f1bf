import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from tsdehaze.cli.main import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def cli():
    """Return a function that runs the CLI in this process and asserts its exit status."""

    def run(*arguments, status=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def sample_data():
    """The directory of third-party imagery, which is not in the repository."""
    if not os.environ.get("TSDEHAZE_TEST_DATA"):
        pytest.skip("TSDEHAZE_TEST_DATA is not set")
    return Path(os.environ["TSDEHAZE_TEST_DATA"])
