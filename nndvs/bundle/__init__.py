"""Bundles on disk: manifests, reading and hashing, and the format registry."""
