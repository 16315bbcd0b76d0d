"""A config with plugin components, which test_code_digest.py copies and edits."""

from digest_helper import get_power

from jaxrestore import models
from jaxrestore.config import Config
from jaxrestore.plugins import Loss, Metric, Mixer, register

FACTORS = [0.5]
FACTORS.append(0.25)


@models.curve
def digest_order(rows, columns):
    return rows + columns


def apply_scale(config):  # The parameter shadows the global on purpose.
    return sum(FACTORS) * config


@register("digest_loss")
class ScaledLoss(Loss):
    """Docstring."""

    def __call__(self, output, target):
        return apply_scale(abs(output - target)) ** get_power()  # Comment.


@register("digest_mixer")
class DepthwiseMixer(Mixer):
    def build(self, hidden, bias):
        return models.DepthwiseConv(silu=True)


@register("digest_metric")
class ConstantMetric(Metric):
    def __call__(self, output, target):
        return 7


config = Config(loss="digest_loss", log_every=50).changed(
    {
        "model.block.curves": ["digest_order"],
        "model.block.mixer": "digest_mixer",
        "validation.metrics": ["digest_metric"],
    }
)
