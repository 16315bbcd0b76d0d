"""The built-in losses. Each imports JAX when it is called, so that configs load without JAX.

Each takes `output` and `target` of shape (batch, height, width, channels), and returns a scalar.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxrestore.errors import require
from jaxrestore.plugins import Loss, register

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    type Images = Float[Array, "b h w c"]
    type Scalar = Float[Array, ""]

_CHARBONNIER_EPSILON = 1e-12
_PSNR_MSE_FLOOR = 10**-4.2  # 42 dB


def _compute_mean_absolute(error: Images) -> Scalar:
    import jax.numpy as jnp

    # Unlike jnp.abs, this has a zero gradient at error == 0, as in PyTorch.
    return (error * jnp.sign(error)).mean()


@register("l1")
class L1(Loss):
    """The mean absolute error."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        return _compute_mean_absolute(output - target)


@register("charbonnier")
class Charbonnier(Loss):
    """The mean of sqrt(error**2 + 1e-12), a smooth form of L1."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        import jax.numpy as jnp

        return jnp.sqrt((output - target) ** 2 + _CHARBONNIER_EPSILON).mean()


@register("mse")
class MSE(Loss):
    """The mean squared error."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        return ((output - target) ** 2).mean()


@register("psnr")
class PSNR(Loss):
    """Negative PSNR, saturating at 42 dB so that nearly clean patches do not dominate."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        import jax.numpy as jnp

        return 10 * jnp.log10(((output - target) ** 2).mean() + _PSNR_MSE_FLOOR)


@register("fft")
class FFT(Loss):
    """L1 over the real and imaginary parts of the error's unnormalized 2D Fourier transform."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        import jax.numpy as jnp

        spectrum = jnp.fft.fft2(output - target, axes=(1, 2))
        return (_compute_mean_absolute(spectrum.real) + _compute_mean_absolute(spectrum.imag)) / 2


@register("ssim")
class SSIM(Loss):
    """One minus `metrics.ssim_gaussian`. It raises `InputError` for a crop of less than 11."""

    def __call__(self, output: Images, target: Images) -> Scalar:
        from jaxrestore.metrics.reference import GAUSSIAN_TAPS, compute_ssim_map

        taps = GAUSSIAN_TAPS.tolist()
        require(
            min(output.shape[1:3]) >= len(taps),
            f"the ssim loss requires crop >= {len(taps)}, got {output.shape[1]}x{output.shape[2]}",
        )

        def apply_gaussian_filter(x: Images) -> Images:
            """Sums shifted slices, which stay in float32 where a GPU convolution uses TF32."""
            height, width = (size - len(taps) + 1 for size in x.shape[1:3])
            vertical: Any = sum(tap * x[:, i : i + height] for i, tap in enumerate(taps))
            result: Any = sum(tap * vertical[:, :, i : i + width] for i, tap in enumerate(taps))
            return result

        return 1 - compute_ssim_map(output, target, apply_gaussian_filter).mean()
