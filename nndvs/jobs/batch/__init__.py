"""Stabilization of a directory tree of videos, one child process per file, locally or on a Dask cluster.

Child processes write only temporary files. The parent moves them to the output directory and writes the records, so a
lost or repeated attempt cannot corrupt an output.
"""
