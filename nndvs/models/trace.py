"""Trace networks for the Core ML and TFLite converters, and cache slow work on a network."""

import hashlib
from collections.abc import Callable, Hashable
from functools import wraps

import torch
from torch.export import ExportedProgram

from nndvs.models.contract import Network

MAX_CACHED_RESULTS = 8


def hash_network(network: Network) -> str:
    """Return the SHA-256 of the network's weights and constants."""
    digest = hashlib.sha256()
    for tensor in (*network.parameters(), *network.buffers()):
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def cache_per_network[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Cache `function`, comparing positional network arguments by `hash_network`.

    Each format, precision and quantization attempt would otherwise repeat the same conversions.
    """
    results: dict[Hashable, Result] = {}

    @wraps(function)
    def call_cached(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        key = (*(hash_network(value) if isinstance(value, Network) else value for value in args), *kwargs.items())
        if key not in results:
            if len(results) == MAX_CACHED_RESULTS:
                del results[next(iter(results))]
            results[key] = function(*args, **kwargs)
        return results[key]

    return call_cached


@cache_per_network
def trace_network(network: Network) -> ExportedProgram:
    """Export `network` with its example inputs."""
    return torch.export.export(network, network.make_example_inputs())
