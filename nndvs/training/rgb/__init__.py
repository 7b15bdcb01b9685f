"""Data and training for the RGB regressor."""
