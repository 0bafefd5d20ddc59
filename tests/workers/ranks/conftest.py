"""Forks the ranks of these tests, which would otherwise spend most of their time on imports."""

import pytest

from tests.support.fork_server import forking


@pytest.fixture(scope="module", autouse=True)
def forked_ranks():
    with forking():
        yield
