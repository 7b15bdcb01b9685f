"""Scores of stabilized videos against their sources, and the parity assertion for users' test suites."""
