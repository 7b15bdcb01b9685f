"""The RGB regressor's host: five frames in, the stabilized middle frame out, with no crop."""
