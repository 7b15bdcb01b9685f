"""The engines that run exported graphs. `base` has the protocol, and `registry` lists the backends.

Importing the registry or a backend's module imports neither an engine nor NumPy.
"""
