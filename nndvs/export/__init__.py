"""Conversion of the torch networks to bundles, and inspection of the written files."""
