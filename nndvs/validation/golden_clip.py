"""`nndvs golden`: golden vectors from a user's clip."""

from pathlib import Path

from nndvs.bundle.reader import Bundle
from nndvs.files import atomic_write
from nndvs.runtime.stabilizer import check_crop
from nndvs.validation.footage import check_motion, get_luma_uint8, load_footage
from nndvs.validation.golden import check_golden_output
from nndvs.validation.golden_inputs import convert_clip_to_inputs
from nndvs.validation.golden_outputs import compute_golden
from nndvs.validation.reference import ReferenceOptions, load_bundle_reference
from nndvs.video import read_frames


def write_clip_golden(
    bundle_path: Path,
    video: Path,
    output: Path,
    *,
    frame_count: int,
    crop: float,
    weights: ReferenceOptions,
    force: bool = False,
) -> None:
    """Write the golden vectors of the first `frame_count` frames of `video` to the directory `output`.

    The outputs are those of the bundle's float models, and the tolerances those of its precision. Raises
    `OutputError` if `output` cannot be replaced, and `VideoError` if `video` is unreadable or barely moves.
    """
    check_crop(crop)
    bundle = Bundle.open(bundle_path)
    check_golden_output(output, force=force)
    contract = bundle.manifest.contract
    footage = load_footage(video, contract.frame_size, frame_count)
    index, inputs = convert_clip_to_inputs(contract, footage.clip, get_luma_uint8(next(read_frames(video))), crop)
    reference = load_bundle_reference(bundle, weights.apply_bundle_defaults(bundle))
    golden = compute_golden(reference, index, inputs, bundle.manifest.precision)
    check_motion(footage, golden.expected["warp"])
    with atomic_write(output, [video]) as temporary_path:
        golden.save(temporary_path)
        check_golden_output(output, force=force)
