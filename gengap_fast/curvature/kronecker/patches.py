"""Σ xxᵀ over the rows x of a factor, which may be a convolution's overlapping patches.

At stride 1, two rows of the window meet the same pairs of pixels as any other two that are equally
far apart, but at the image's edges. So the products of the middle are made once for each distance.
"""

from torch import Tensor

from gengap_fast import kernels

# With fewer patches or features, the many small products cost more than they save.
_FEWEST_PATCHES, _FEWEST_FEATURES = 1024, 128


def add_products(sums: Tensor, rows: Tensor, axes: int) -> None:
    """Adds to the upper triangle of `sums`. The first `axes` axes of `rows` count the rows."""
    columns = rows.movedim(tuple(range(axes)), tuple(range(-axes, 0)))
    # A convolution's are [channels, 1, *window, examples, rows of an example, *positions].
    is_patches = columns.ndim == 2 * axes > 4 and columns.stride(2) == columns.stride(axes + 2)
    is_large = rows.shape[:axes].numel() >= _FEWEST_PATCHES and len(sums) >= _FEWEST_FEATURES
    if not (is_patches and is_large and 2 < 2 * columns.shape[2] <= columns.shape[axes + 2]):
        kernels.dense_gram(sums, columns, columns, column_axes=axes, upper=True)
        return
    taps, length, sizes = columns.shape[2], columns.shape[axes + 2], list(columns.shape)
    sizes[2], sizes[axes + 2] = 1, length + taps - 1
    pixels = columns.as_strided(sizes, columns.stride())
    features = columns.shape[0], taps, columns.shape[3:axes].numel()
    blocks = sums.unflatten(1, features).unflatten(0, features)

    def added(out: Tensor, distance: int, first: int, stop: int) -> Tensor:
        if first < stop:
            left, right = (pixels.narrow(axes + 2, first + k, stop - first) for k in (0, distance))
            kernels.dense_gram(out, left, right, column_axes=axes, upper=not distance)
        return out

    for distance in range(taps):
        last = taps - distance - 1
        middle = added(sums.new_zeros(2 * [len(sums) // taps]), distance, last, length)
        for tap in range(last + 1):
            block = added(
                added(middle.clone(), distance, tap, last), distance, length, length + tap
            )
            block = block.view(2 * features[::2])
            blocks[:, tap, :, :, tap + distance] += block
            if distance:
                blocks[:, tap + distance, :, :, tap] += block.permute(2, 3, 0, 1)
