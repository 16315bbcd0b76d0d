import jax
import numpy as np
import pytest

from jaxrestore.config import Config
from jaxrestore.losses import FFT, SSIM
from jaxrestore.metrics import ssim_gaussian
from jaxrestore.training.step import compute_sample_losses
from tests.helpers import make_random_image

OUTPUT = make_random_image(16, 20, seed=0)[None] / np.float32(255)
TARGET = (OUTPUT + make_random_image(16, 20, seed=1) / np.float32(255)) / 2


def test_ssim_loss_is_one_minus_ssim_gaussian():
    expected = 1 - ssim_gaussian(OUTPUT[0], TARGET[0])
    assert jax.jit(SSIM())(OUTPUT, TARGET) == pytest.approx(expected, abs=1e-5)


def test_compute_sample_losses_adds_the_weighted_fft_loss_to_l1():
    spectrum = np.fft.fft2(OUTPUT - TARGET, axes=(1, 2))
    fft_loss = np.abs([spectrum.real, spectrum.imag]).mean()
    config = Config(loss=("l1", FFT(weight=0.1)))
    compute_losses = jax.jit(compute_sample_losses, static_argnums=0)
    (total,) = compute_losses(config, OUTPUT, TARGET, np.ones(1, np.float32))
    assert total == pytest.approx(np.abs(OUTPUT - TARGET).mean() + 0.1 * fft_loss, rel=1e-5)


def test_fft_gradient_is_zero_and_ssim_gradient_is_finite_at_the_target():
    def compute_loss(output, target):
        return FFT()(output, target) + 0 * SSIM()(output, target)

    assert not jax.jit(jax.grad(compute_loss))(OUTPUT, OUTPUT).any()
