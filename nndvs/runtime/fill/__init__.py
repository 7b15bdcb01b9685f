"""Filling the part of an output that lies outside its source frame from other frames."""
