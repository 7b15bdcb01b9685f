from functools import cache

import pytest

from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother


@pytest.fixture(scope="session")
def load_float_graphs():
    """A function that returns the shipped float models for a lookahead."""
    return cache(lambda lookahead=0: torch_graphs(load_estimator(), load_smoother(lookahead=lookahead)))
