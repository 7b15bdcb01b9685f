"""Latency and memory of bundles, on this machine and from phones."""
