from collections.abc import Callable
from pathlib import Path

import pytest

from nndvs.video import RewriteResult, rewrite_video
from tests.video.media import copy_planes


@pytest.fixture
def rewrite(tmp_path: Path) -> Callable[..., tuple[Path, RewriteResult]]:
    """Run `rewrite_video` with the fastest preset. The default transform copies each frame."""

    def run_rewrite(
        source: Path, name: str = "out.mp4", transform=copy_planes, **options
    ) -> tuple[Path, RewriteResult]:
        output = tmp_path / name
        return output, rewrite_video(source, output, transform, **{"preset": "ultrafast", **options})

    return run_rewrite
