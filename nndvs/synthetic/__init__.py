"""Generated images, camera shake and clips: training data with no third-party content, and the sample video."""
