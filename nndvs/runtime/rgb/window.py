"""The regressor's window of five frames, and the order in which they are composited."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from nndvs.bundle.rgb import WINDOW_FRAME_COUNT as WINDOW_FRAME_COUNT

MIDDLE_INDEX = WINDOW_FRAME_COUNT // 2
# The middle frame is also the background, with its edges replicated, for corners that no frame covers.
COMPOSITING_ORDER = (0, 4, 1, 3, MIDDLE_INDEX)
# Beyond its edge, a frame's opacity falls to zero over this fraction of its side.
FEATHER_FRACTION = 0.004


def iterate_windows[Item](shot: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield the window centered on each frame of `shot`.

    Near either end, the middle frame replaces a missing neighbor and the neighbor opposite to it. An asymmetric window
    would make a constant pan look like a sudden stop.
    """
    window: deque[Item | None] = deque([None] * WINDOW_FRAME_COUNT, WINDOW_FRAME_COUNT)
    for frame in chain(shot, [None] * MIDDLE_INDEX):
        window.append(frame)
        if (middle := window[MIDDLE_INDEX]) is not None:
            pairs = zip(window, reversed(window), strict=True)
            yield [middle if neighbor is None or opposite is None else neighbor for neighbor, opposite in pairs]
