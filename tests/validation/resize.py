import cv2
import numpy as np


def downsample_with_mipmaps(gray, width, height):
    """Emulate one LINEAR_MIPMAP_LINEAR draw: 8-bit mipmaps, and a blend of bilinear samples from the two nearest."""
    level, blend = divmod(np.log2(max(gray.shape[1] / width, gray.shape[0] / height)), 1)
    mipmaps = [gray]
    while len(mipmaps) < level + 2:
        mipmaps.append(cv2.resize(mipmaps[-1], (mipmaps[-1].shape[1] // 2, mipmaps[-1].shape[0] // 2)))
    fine, coarse = (cv2.resize(mipmap.astype(np.float32), (width, height)) for mipmap in mipmaps[-2:])
    return ((1 - blend) * fine + blend * coarse).round().astype(np.float32)
