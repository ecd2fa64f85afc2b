"""Sharing a test's cases between `make test` and `make test-long`."""

import pytest


def long_except(quick, cases):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in cases]
