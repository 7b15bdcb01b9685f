import sys

import pytest

from nndvs.bundle.formats import FORMATS

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="LiteRT's converter runs on Linux only")
ALL_FORMATS = [pytest.param(name, marks=LINUX_ONLY if name == "tflite" else ()) for name in FORMATS]
