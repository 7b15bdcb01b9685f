"""The motion estimator: a downsampled gray frame in, the camera's motion as a mesh and a confidence out."""
