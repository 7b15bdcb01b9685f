"""Numerical validation of bundles: parity with the float models, golden vectors and the fp16 simulation."""
