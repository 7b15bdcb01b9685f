"""Core ML's ops in NumPy, with the parameter names of its MIL reference.

A kernel declares only the parameters that it implements, so a package that sets any other fails to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from nndvs.geometry import build_interpolation_matrix


def _conv(
    x: ndarray,
    weight: ndarray,
    strides: ndarray,
    pad_type: str,
    pad: ndarray,
    dilations: ndarray,
    groups: int,
    bias: ndarray | None = None,
) -> ndarray:
    if groups != 1 or pad_type not in ("valid", "custom"):
        raise ValueError(f"conv needs groups=1 and valid or custom padding, got {groups} and '{pad_type}'")
    if pad_type == "custom":
        x = np.pad(x, [(0, 0), (0, 0), *pad.reshape(2, 2)])
    kernel_extent = (np.array(weight.shape[2:]) - 1) * dilations + 1
    windows = sliding_window_view(x, tuple(kernel_extent), (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    result = np.tensordot(weight, windows, ((1, 2, 3), (1, 4, 5))).swapaxes(0, 1)
    return result if bias is None else result + bias[:, None, None]


def _matmul(x: ndarray, y: ndarray, transpose_x: bool, transpose_y: bool) -> ndarray:
    return np.asarray((x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y))


def _slice(
    x: ndarray,
    begin: ndarray,
    end: ndarray,
    stride: Sequence[int] | None = None,
    begin_mask: Sequence[bool] | None = None,
    end_mask: Sequence[bool] | None = None,
) -> ndarray:
    slices = []
    for axis in range(x.ndim):
        start = None if begin_mask is not None and begin_mask[axis] else begin[axis]
        stop = None if end_mask is not None and end_mask[axis] else end[axis]
        slices.append(slice(start, stop, None if stride is None else stride[axis]))
    index = tuple(slices)
    return x[index]


def _concat(values: list[ndarray], axis: int, interleave: bool) -> ndarray:
    if interleave:
        raise ValueError("concat needs interleave=False")
    return np.concatenate(values, axis)


def _pad(x: ndarray, pad: ndarray, mode: str, constant_val: float) -> ndarray:
    if mode != "constant":
        raise ValueError(f"pad needs mode 'constant', got '{mode}'")
    return np.pad(x, [*[(0, 0)] * (x.ndim - len(pad) // 2), *pad.reshape(-1, 2)], constant_values=constant_val)


def _avg_pool(x: ndarray, kernel_sizes: ndarray, pad: ndarray, **_: Any) -> ndarray:
    if tuple(kernel_sizes) != x.shape[2:] or pad.any():
        raise ValueError(f"avg_pool needs kernel_sizes {x.shape[2:]} and no padding, got {kernel_sizes} and {pad}")
    return np.asarray(x.mean((2, 3), keepdims=True))


def _upsample_bilinear(
    x: ndarray,
    scale_factor_height: float,
    scale_factor_width: float,
    align_corners: bool,
    half_pixel_centers: bool = False,
) -> ndarray:
    if not align_corners or half_pixel_centers:
        raise ValueError("upsample_bilinear needs align_corners=True and half_pixel_centers=False")
    # The converter's factors give integer sizes. The fp16 simulation rounds the factors, so round the sizes back.
    rows, columns = (
        build_interpolation_matrix(size, round(size * factor)).astype(np.float32)
        for size, factor in zip(x.shape[2:], (scale_factor_height, scale_factor_width), strict=True)
    )
    return np.asarray(rows @ x @ columns.T)


def _softmax(x: ndarray, axis: int) -> ndarray:
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis, keepdims=True))


def _quantize(input: ndarray, scale: ndarray, output_dtype: str, zero_point: int = 0) -> ndarray:
    limits = np.iinfo(output_dtype)
    return np.asarray(np.clip(np.rint(input / scale) + zero_point, limits.min, limits.max))


def _make_reduction(reduce: Callable[..., ndarray]) -> Callable[..., ndarray]:
    return lambda x, axes, keep_dims: reduce(x, tuple(axes), keepdims=bool(keep_dims))


KERNELS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: np.abs(x),
    "add": lambda x, y: x + y,
    "avg_pool": _avg_pool,
    "cast": lambda x, dtype: x if dtype in ("fp16", "fp32") else x.astype(dtype),
    "clip": lambda x, alpha, beta: x.clip(alpha, beta),
    "concat": _concat,
    "conv": _conv,
    "coreml_update_state": lambda state, value: value,
    "dequantize": lambda input, scale, zero_point=0: (input - np.float32(zero_point)) * scale,
    "exp": lambda x: np.exp(x),
    "floor": lambda x: np.floor(x),
    "identity": lambda x: x,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "less": lambda x, y: x < y,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "log": lambda x, epsilon: np.log(x + epsilon),
    "matmul": _matmul,
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "mul": lambda x, y: x * y,
    "pad": _pad,
    "quantize": _quantize,
    "read_state": lambda input: input,
    "real_div": lambda x, y: x / y,
    "reduce_max": _make_reduction(np.max),
    "reduce_mean": _make_reduction(np.mean),
    "reduce_sum": _make_reduction(np.sum),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: x.clip(0, 6),
    "reshape": lambda x, shape: x.reshape(shape),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "slice_by_index": _slice,
    "softmax": _softmax,
    "split": lambda x, split_sizes, axis: np.split(x, np.cumsum(split_sizes)[:-1], axis),
    "sqrt": lambda x: np.sqrt(x),
    "sub": lambda x, y: x - y,
    "tanh": lambda x: np.tanh(x),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, perm: x.transpose(perm),
    "upsample_bilinear": _upsample_bilinear,
}
# These only copy or select values, so their results need no rounding.
EXACT_OPS = frozenset(
    [
        "abs",
        "clip",
        "concat",
        "identity",
        "maximum",
        "minimum",
        "pad",
        "reduce_max",
        "relu",
        "relu6",
        "reshape",
        "select",
        "slice_by_index",
        "split",
        "tile",
        "transpose",
    ]
)
