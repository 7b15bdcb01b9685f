"""Downsampling a camera frame to the estimator's gray input."""

import cv2
import numpy as np


def halve_to_size(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Halve each side of `image` while it is at least twice `width` or `height`."""
    while image.shape[1] >= 2 * width or image.shape[0] >= 2 * height:
        rows, columns = image.shape[:2]
        size = (columns // 2 if columns >= 2 * width else columns, rows // 2 if rows >= 2 * height else rows)
        image = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    return image


def downsample_frame(image: np.ndarray, width: int, height: int, level_scale: int = 1) -> np.ndarray:
    """Return the HxW, HxWx3 or HxWx4 `image` as float32 gray of `width` by `height`, divided by `level_scale`.

    As with a GPU's mipmaps, a side is halved while it is at least twice its target, and then sampled bilinearly.
    """
    image = halve_to_size(image, width, height).astype(np.float32)
    if image.shape == (height, width) and level_scale == 1:  # The steps below would change no value.
        return image
    if image.ndim == 3:
        # Red and blue have equal weights, so RGB and BGR frames give the same motion.
        image = cv2.transform(image, np.array([[0.25, 0.5, 0.25, 0]], np.float32)[:, : image.shape[2]])
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    # fp16 represents multiples of 1/8 exactly up to 256, so every precision gets the same frame.
    return np.asarray(np.rint(image * (8 / level_scale)) / 8)
