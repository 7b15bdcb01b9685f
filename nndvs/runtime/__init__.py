"""The host logic that an app ports: downsample, run two graphs, warp. It never imports torch."""
