"""The networks of the RGB regressor paper, which map five frames to one."""
