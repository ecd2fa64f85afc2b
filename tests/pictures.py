"""Assertions on pictures."""

import numpy as np

from omni_bench.peer import level_differences


def assert_same_picture(got, expected):
    assert got.size == expected.size
    assert np.asarray(expected).std() > 20, "a flat picture would prove nothing"
    assert level_differences(got, expected).max() <= 1
