"""Opening a bundle whose kind the caller does not know."""

from pathlib import Path

from nndvs.bundle.reader import Bundle, read_manifest_fields
from nndvs.bundle.rgb import RgbBundle

AnyBundle = Bundle | RgbBundle


def open_bundle(path: Path | str) -> AnyBundle:
    """Open the mesh or RGB bundle in the directory `path`. Raises `BundleError` if it is missing or corrupt."""
    fields = read_manifest_fields(Path(path))
    bundle_type = RgbBundle if fields.get("kind") == RgbBundle.kind else Bundle
    return bundle_type.from_manifest_fields(Path(path), fields)
