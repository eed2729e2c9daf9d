"""Fixtures for every test: a private cache, seeded properties and the zoo."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import require

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["STROP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def zoo():
    """A function from a file's name to its path in the folder of real models."""
    require("STROP_ZOO" in os.environ, "STROP_ZOO is not set")

    def find(name):
        path = Path(os.environ["STROP_ZOO"]) / name
        if not path.exists():
            pytest.skip(f"{name} is not in STROP_ZOO")
        return path

    return find
