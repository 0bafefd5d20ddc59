"""Fixtures for the task engine's tests."""

import pytest

from tests.support.task_models import saved


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function from a tiny model's name to its folder, which tests must not change."""
    folder = tmp_path_factory.mktemp("tasks")
    return lambda name: saved(name, folder)
