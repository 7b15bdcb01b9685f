"""Offline mode: the steadiest path through a whole clip that the crop margin allows."""
