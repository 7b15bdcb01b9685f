"""The path smoothers, which map recent motions to a warp."""
