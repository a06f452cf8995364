"""Transposed convolution, resizing and sampling, against PyTorch and ONNX's reference."""

from itertools import product

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from table import bound, case, floats, in_torch, ints, sweep
from treadle.relax import op


def transposed(x, w, strides=1, **options):
    convolve = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    return in_torch(convolve, stride=strides, **options)(x, w)


for label, x, w, attrs in [
    ("plain", (2, 3, 5, 4), (3, 5, 3, 2), {}),
    ("doubling", (1, 8, 5, 17), (8, 16, 4, 4), {"strides": 2, "padding": 1}),
    ("gaps", (1, 2, 3, 4), (2, 3, 2, 3), {"strides": (3, 2), "output_padding": (2, 1)}),
    ("dilated", (1, 2, 4, 5), (2, 2, 3, 3), {"strides": (2, 3), "dilation": 2, "padding": (1, 3)}),
    ("grouped", (2, 6, 3, 3), (6, 2, 3, 3), {"groups": 3, "strides": 2}),
    ("1d", (2, 3, 7), (3, 4, 3), {"strides": 2, "padding": 2, "output_padding": 1}),
    ("3d", (1, 2, 3, 2, 4), (2, 3, 2, 3, 2), {"strides": 2}),
]:
    build = bound(getattr(op.nn, f"conv{len(x) - 2}d_transpose"), **attrs)
    case(
        f"transposed-{label}",
        build,
        bound(transposed, **attrs),
        x,
        w,
        batched=int(label in ("plain", "3d")),
    )
case(
    "transposed-layouts",
    bound(op.nn.conv2d_transpose, 2, (0, 1, 2, 0), data_layout="NHWC", kernel_layout="HWOI"),
    lambda x, w: np.moveaxis(transposed(np.moveaxis(x, 3, 1), w.T.mT, 2)[:, :, :-2, 1:], 1, 3),
    (1, 4, 5, 3),
    (3, 3, 8, 3),
)
case(
    "transposed-infinite",
    bound(op.nn.conv1d_transpose, 2),
    lambda x, w: np.array([[[np.inf, 1, np.inf, 2]]]),
    np.float32([[[1, 2]]]),
    np.float32([[[np.inf, 1]]]),
)
sweep(
    "transposed-channels",
    bound(op.nn.conv1d_transpose, 2),
    lambda x, w: np.einsum("ncw,cok->nowk", x, w).reshape(2, 3, 8),
    lambda n: [(2, n, 4), (n, 3, 2)],
)


def onnx_resize(x, size, roi=None, scales=None, **attrs):
    given = {"x": x, "roi": roi, "scales": scales, "size": None if scales else size}
    feeds = {name: np.array(value) for name, value in given.items() if value is not None}
    inputs = [name if name in feeds else "" for name in given]
    attrs.setdefault("axes", [2, 3])
    return ReferenceEvaluator(helper.make_node("Resize", inputs, ["y"], **attrs)).run(None, feeds)[
        0
    ]


def resizing(label, shape, size, method, mode, ours=None, theirs=None):
    options = {"method": method, "coordinate_transformation_mode": mode, **(ours or {})}
    attrs = {"mode": method.partition("_")[0], "coordinate_transformation_mode": mode}
    reference = bound(onnx_resize, size, **attrs, **(theirs or {}))
    case(f"resize-{label}", bound(op.image.resize2d, size, **options), reference, shape)


for mode in ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]:
    resizing(f"linear-{mode}", (1, 2, 4, 5), (1, 11), "linear", mode)
    resizing(f"cubic-{mode}", (1, 1, 7, 5), (3, 9), "cubic", mode)
for rounding, mode in product(
    ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"], ["half_pixel", "asymmetric"]
):
    ours, theirs = {"rounding_method": rounding}, {"nearest_mode": rounding}
    resizing(f"{rounding}-{mode}", (1, 1, 4, 8), (8, 4), "nearest_neighbor", mode, ours, theirs)
resizing(
    "excluded",
    (1, 1, 4, 5),
    (9, 7),
    "cubic",
    "half_pixel",
    {"cubic_alpha": -0.5, "cubic_exclude": 1},
    {"cubic_coeff_a": -0.5, "exclude_outside": 1},
)
CROP = {"roi": [0.25, -0.125, 1.25, 0.75], "extrapolation_value": 9.0}
resizing("cropped", (1, 1, 5, 4), (4, 4), "linear", "tf_crop_and_resize", CROP, CROP)
case(
    "resize-repeats",
    bound(op.image.resize2d, (4, 9), None, "NHWC", "nearest_neighbor", "asymmetric"),
    lambda x: x.repeat(2, 1).repeat(3, 2),
    ints(0, 99, 1, 2, 3, 5),
)
case(
    "resize-bytes",
    bound(op.image.resize2d, (2, 7), method="cubic"),
    lambda x: np.clip(np.rint(onnx_resize(x.astype("float64"), (2, 7), mode="cubic")), 0, 255),
    np.uint8([[[[0, 255, 255], [255, 0, 3]]]]),
)
sweep(
    "resize-batch",
    bound(op.image.resize2d, 3),
    in_torch(functional.interpolate, 3, mode="bilinear"),
    lambda n: [(n, 2, 2, 4)],
)

for method, padding, aligned in product(
    ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [False, True]
):
    grid = floats(2, 3, 5, 2) * 1.5
    grid[0, 0, :, 0] = [-1, 1, 0, -1.5, 0.5]
    case(
        f"grid_sample-{method}-{padding}-{aligned}",
        bound(op.image.grid_sample, method, "NCHW", padding, aligned),
        in_torch(functional.grid_sample, method, padding, aligned),
        (2, 3, 1 if aligned and padding == "reflection" else 3, 4),
        grid,
    )
for method in ["nearest", "bilinear"]:
    case(
        f"grid_sample-volume-{method}",
        bound(op.image.grid_sample, method, "NCDHW"),
        in_torch(functional.grid_sample, method, align_corners=False),
        (1, 2, 3, 4, 5),
        (1, 2, 3, 4, 3),
        batched=2,
    )
