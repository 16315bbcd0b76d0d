"""The schema of a training config. The defaults are EAMamba's published hyperparameters."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxrestore import losses  # noqa: F401 (importing it registers the losses)
from jaxrestore.architectures import Compute, EAMambaConfig
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import (
    ASCENDING,
    NON_EMPTY,
    Fraction,
    FractionBelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from jaxrestore.config.loader import load_python_file
from jaxrestore.degradations.steps import BlurSigma, JpegQuality, NoiseSigma
from jaxrestore.errors import InputError, format_suggestion, require
from jaxrestore.imaging.resizing import ResamplingFilter
from jaxrestore.plugins import DegradationStep, Loss, Metric, ModelConfig

Task = Literal["denoise", "deblur", "dehaze", "derain", "super-resolution", "underwater", "other"]
Layout = Literal["paired", "clean", "reside", "realsr", "hide", "dpdd"]

_ShakeLength = Annotated[float, Field(ge=0, le=200)]
_DownscaleFactor = Annotated[float, Field(ge=1, le=16)]
_ZoomFactor = Annotated[float, Field(ge=1)]
_Seed = Annotated[int, Field(ge=0, lt=2**31)]

_DEFAULT_EMA_DECAY = 0.999
_MIN_EMA_HORIZONS_PER_RUN = 20


@dataclass(frozen=True)
class Stage(BaseConfig):
    """A stage of progressive training, with a constant patch size and batch size."""

    share: PositiveFloat
    """The stage's length, relative to the other stages."""
    crop: PositiveInt
    """The height and width of an input patch, in pixels."""
    batch: PositiveInt
    """The number of patches in a step, over all devices."""


@dataclass(frozen=True)
class Degradation(BaseConfig):
    """Synthesizes inputs from clean images. Each (low, high) range is sampled for each patch."""

    haze: Annotated[tuple[Fraction, Fraction], ASCENDING] | None = None
    """The range of the haze density (1 - transmission), from 0 to 1."""
    depth: Fraction = 0.0
    """The probability that the haze follows a synthetic depth map."""
    auto_exposure: Fraction = 0.0
    """The probability that a hazy input is darkened to about its target's brightness, as a camera's
    light meter does. A dehazer then learns not to darken gray fog."""
    shake: Annotated[tuple[_ShakeLength, _ShakeLength], ASCENDING] | None = None
    """The range of the motion blur's path length, in pixels."""
    blur: Annotated[tuple[BlurSigma, BlurSigma], ASCENDING] | None = None
    """The range of the Gaussian blur's sigma, in pixels."""
    downscale: Annotated[tuple[_DownscaleFactor, _DownscaleFactor], ASCENDING] | None = None
    """The range of a factor by which to downscale and then upscale. The model's own scale factor
    is applied in addition."""
    resampling: Annotated[tuple[ResamplingFilter, ...], NON_EMPTY] = ("bicubic",)
    """The filters from which each patch draws one, to downscale by the model's scale factor."""
    dim: Fraction = 0.0
    """The probability that a patch and its target are underexposed by up to one stop."""
    noise: Annotated[tuple[NoiseSigma, NoiseSigma], ASCENDING] | None = None
    """The range of the Gaussian noise's sigma, on a scale of 255. The result is not clipped."""
    camera: Fraction = 0.0
    """The probability that the noise passes through a simulated camera pipeline."""
    uneven: Fraction = 0.0
    """The probability that the noise level varies spatially, and that the result is clipped."""
    hot: Fraction = 0.0
    """The probability that a patch has hot pixels."""
    flat: Fraction = 0.0
    """The probability that a patch has a constant region without noise or blur, like a border."""
    jpeg: Annotated[tuple[JpegQuality, JpegQuality], ASCENDING] | None = None
    """The range of the JPEG quality, from 1 to 100."""
    jpeg_instead: Fraction = 0.0
    """If above 0, the probability of JPEG compression, which then replaces the noise."""
    untouched: Fraction = 0.0
    """The probability that a patch is not degraded."""
    faded: Fraction = 0.0
    """The probability that a patch is not degraded, and that it and its target get lifted blacks
    and less contrast. A dehazer then learns that such a scene is not hazy."""
    vivid: Fraction = 0.0
    """The probability that a patch first gets extreme colors: saturated, black, white or flat."""
    stars: Fraction = 0.0
    """The probability that a patch is first converted to a synthetic night sky."""
    extra: tuple[str | DegradationStep, ...] = ()
    """Registered degradation steps, in order. Most are applied last; lens_blur follows blur."""

    def check(self) -> None:
        require(
            self.jpeg or not self.jpeg_instead,
            f"jpeg_instead={self.jpeg_instead} requires a range of qualities in jpeg, got None",
        )


@dataclass(frozen=True)
class Source(BaseConfig):
    """The location of images: a dataset's root, or two directories, LMDBs or file lists."""

    root: Path | None = None
    """The directory of a dataset, in the layout in which it is distributed."""
    inputs: Path | None = None
    """The directory, LMDB or file list of the degraded images."""
    targets: Path | None = None
    """The directory, LMDB or file list of the ground-truth images."""
    subset: str | None = None
    """The subset of root to use, if it has several: its, ots, indoor, outdoor, gopro, set5..."""

    @property
    def is_specified(self) -> bool:
        """Whether any path is set."""
        return bool(self.root or self.inputs or self.targets)


@dataclass(frozen=True)
class Data(Source):
    """The training images and their preprocessing."""

    layout: Layout = "paired"
    """How files are paired. With clean, or with `targets` alone, a degradation synthesizes the
    inputs."""
    scale: PositiveInt | None = None
    """Which of a dataset's scale factors to use. The default is a super-resolution model's own."""
    features: tuple[str, str] = ("lr", "hr")
    """The names of the input and target features of a tensorflow-datasets builder."""
    degradation: Degradation = Degradation()
    resize: PositiveInt | None = None
    """First resize every image to this height and width."""
    zoom_out: Annotated[tuple[_ZoomFactor, _ZoomFactor], ASCENDING] | None = None
    """The range of a factor: each patch is downscaled from a region that is this many times
    wider, if the image is large enough."""
    crop_candidates: PositiveInt = 1
    """Draw this many regions for each patch, and keep the one whose target has the most detail.
    Above 1, fewer steps are spent on featureless regions."""
    augment: Literal["dihedral", "flip", "none"] = "dihedral"
    """The geometric augmentation. dihedral uses flips and rotations by 90 degrees."""
    cache: Path | None = None
    """The directory of decoded images. The default is in the user's cache directory."""
    use_cache: bool = True
    """Cache decoded images. Without the cache, images are decoded for every patch."""
    threads: PositiveInt = 2
    """The number of threads that load patches."""
    allow_test_images: bool = False
    """Train on every image of `inputs` and `targets`, or on a root that is named as a test set."""

    @property
    def has_synthetic_inputs(self) -> bool:
        """Whether the inputs are synthesized from the targets."""
        return self.layout == "clean" or bool(self.targets and not self.inputs)


@dataclass(frozen=True)
class Validation(Source):
    """The validation images and metrics.

    Without a source of its own, it uses the dataset's validation split, or else the holdout.
    Without either, the test split is scored, and no best weights are selected.
    """

    holdout: NonNegativeFloat = 0.0
    """Without a validation split: the fraction (below 1) or number of targets to hold out."""
    every: PositiveInt = 3000
    """The number of steps between validations."""
    crop: PositiveInt | None = 128
    """The size of one fixed patch to score in each image. None scores the whole image."""
    limit: PositiveInt | None = None
    """The maximum number of images to score."""
    noise: NonNegativeFloat | None = None
    """For clean images: the sigma of Gaussian noise that replaces the training degradation."""
    metrics: tuple[str | Metric, ...] = ()
    """Registered metrics to compute in addition to psnr and ssim."""
    best: tuple[str, ...] = ("psnr",)
    """The metrics for each of which the best weights are saved."""

    def check(self) -> None:
        names = ["psnr", "ssim", *(metric.kind for metric in Metric.parse_list(self.metrics))]
        for name in self.best:
            require(
                name in names,
                f"best contains {name}, which is not scored; {format_suggestion(name, names)}",
            )


@dataclass(frozen=True)
class Optimizer(BaseConfig):
    """The optimizer, gradient clipping and the exponential moving average (EMA) of the weights."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon orthogonalizes the updates of large matrices, and uses AdamW for other parameters."""
    lr: PositiveFloat = 3e-4
    """The peak learning rate."""
    betas: tuple[FractionBelowOne, FractionBelowOne] = (0.9, 0.999)
    """The decay rates of Adam's first and second moments."""
    weight_decay: NonNegativeFloat = 1e-4
    """The decoupled weight decay, per unit of learning rate."""
    clip: PositiveFloat | None = 0.01
    """The maximum global norm of the gradient. None disables clipping."""
    ema: FractionBelowOne | Literal["auto"] | None = "auto"
    """The decay of the EMA weights, which are validated and exported. auto is 0.999, or less in a
    short run. None disables the EMA."""

    @property
    def ema_decay(self) -> float | None:
        """`ema`, with "auto" replaced by the default decay."""
        return _DEFAULT_EMA_DECAY if self.ema == "auto" else self.ema


def get_max_ema_decay(steps: int) -> float:
    """Returns the decay whose horizon, 1 / (1 - decay), is a twentieth of `steps`.

    With a longer horizon, the final EMA would still depend on the initial weights.
    """
    return max(0.0, 1 - _MIN_EMA_HORIZONS_PER_RUN / max(steps, 1))


@dataclass(frozen=True)
class Schedule(BaseConfig):
    """The learning rate: warmup, a constant phase, then cosine decay.

    Lengths are fractions of the run's steps.
    """

    warmup: NonNegativeFloat = 0.0
    """The length of the linear warmup."""
    warmup_from: NonNegativeFloat = 0.001
    """The initial learning rate, as a fraction of the peak."""
    warmup_stairs: PositiveInt | None = None
    """The number of discrete levels in the warmup. By default the rate rises at every step."""
    hold: NonNegativeFloat = 138 / 450
    """The length of the constant phase at the peak learning rate."""
    cosine: NonNegativeFloat | None = None
    """The length of the cosine decay. The default is the rest of the run."""
    final_lr: NonNegativeFloat = 1e-6
    """The learning rate at the end of the cosine decay."""
    halve_at: tuple[NonNegativeFloat, ...] = ()
    """The fractions of the run at which the learning rate is halved."""


@dataclass(frozen=True)
class Cluster(BaseConfig):
    """Multi-process training. Under SLURM's srun, these are detected automatically."""

    coordinator: str | None = None
    """The host:port of process 0."""
    processes: PositiveInt | None = None
    """The number of processes."""
    process: NonNegativeInt | None = None
    """The index of this process."""

    def check(self) -> None:
        if self.process is not None and self.processes is not None:
            require(
                self.process < self.processes,
                f"process must be less than processes = {self.processes}, got {self.process}",
            )


@dataclass(frozen=True)
class Config(BaseConfig):
    """The configuration of a training run."""

    workdir: Path | None = None
    """The output directory, by default runs/<config name>. A run that it contains is resumed."""
    steps: PositiveInt = 450_000
    """The number of optimizer steps. The schedule and the stages are scaled to it."""
    batch: PositiveInt | None = None
    """The global batch size, which overrides that of each stage."""
    crop: PositiveInt | None = None
    """The patch size, which overrides that of each stage."""
    seed: _Seed = 2454
    """The seed of the initial weights, the sample order and the augmentation."""
    init_from: str | Path | None = None
    """Start from the architecture and weights of this model: anything that `restore` accepts."""
    init_partial: bool = False
    """With init_from, keep this config's architecture, and load only the tensors whose names and
    shapes match. The others are initialized as in a new run."""
    freeze: tuple[str, ...] = ()
    """Shell-style patterns of the tensors or modules that training must not change, such as
    'encoder_level*' or 'latent.0'. A pattern that starts with '!' excludes its matches."""
    allow_code_change: bool = False
    """Resume even though the code of a plugin component has changed since the last start."""
    zero_output: bool = False
    """Initialize the output layer to zero, so that the network starts as the identity. This helps
    short runs."""
    checkpoint_every: PositiveInt = 1000
    """The number of steps between checkpoints."""
    keep_last: PositiveInt = 2
    """The number of recent checkpoints to keep."""
    keep_every: PositiveInt | None = 50_000
    """Also keep the checkpoint at each multiple of this step count permanently."""
    log_every: PositiveInt = 50
    """The number of steps between TensorBoard records. metrics.jsonl has every step."""
    pixels_per_pass: PositiveInt | None = None
    """The maximum input pixels in one device's microbatch. A larger batch uses gradient
    accumulation. The default is 150,000, or more on a GPU that has the memory."""
    task: Task = "other"
    """The task that is stored with the weights. It tells `restore` whether tiling is valid."""
    loss: str | Loss | tuple[str | Loss, ...] = "l1"
    """The loss, or several losses whose weighted sum is minimized."""
    model: ModelConfig = EAMambaConfig()
    compute: Compute = Compute(precision="tf32")
    data: Data = Data()
    validation: Validation = Validation()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    stages: Annotated[tuple[Stage, ...], NON_EMPTY] = (
        Stage(138, 128, 64),
        Stage(96, 160, 40),
        Stage(72, 192, 32),
        Stage(54, 256, 16),
        Stage(54, 320, 8),
        Stage(36, 384, 8),
    )
    cluster: Cluster = Cluster()

    def check(self) -> None:
        weights = [loss.weight for loss in Loss.parse_list(self.loss)]
        require(
            any(weights) and min(weights) >= 0,
            f"loss needs a term with a positive weight and none with a negative one, got the"
            f" weights {weights}",
        )
        if self.optimizer.ema == "auto":
            optimizer = self.optimizer.changed({"ema": self._limit_ema_decay(self.steps)})
            self._set_frozen_field("optimizer", optimizer)

    def _limit_ema_decay(self, steps: int) -> float | None:
        decay = self.optimizer.ema_decay
        return None if decay is None else min(decay, get_max_ema_decay(steps))

    def get_derived_overrides(self, changes: Mapping[str, Any]) -> dict[str, object]:
        """Lowers the EMA decay if `changes` shortens the run."""
        if changes.get("steps", self.steps) >= self.steps:
            return {}
        return {"optimizer.ema": self._limit_ema_decay(changes["steps"])}

    def get_stage_ranges(self) -> list[tuple[range, Stage]]:
        """Returns the zero-based steps of each non-empty stage, with `crop` and `batch` applied."""
        if self.crop and self.batch:
            return [(range(self.steps), Stage(1, self.crop, self.batch))]
        cumulative_shares = list(itertools.accumulate(stage.share for stage in self.stages))
        end_steps = [round(self.steps * end / cumulative_shares[-1]) for end in cumulative_shares]
        step_ranges = itertools.starmap(range, itertools.pairwise([0, *end_steps]))
        return [
            (steps, Stage(stage.share, self.crop or stage.crop, self.batch or stage.batch))
            for steps, stage in zip(step_ranges, self.stages, strict=True)
            if steps
        ]


def load_config(name: str | Path) -> Config:
    """Executes a config file, given by path or by bundled name, and returns its `config`.

    Raises:
        InputError: If the file is missing, raises an exception, or does not define a `Config`.
    """
    config = getattr(load_python_file(name), "config", None)
    if not isinstance(config, Config):
        raise InputError(
            f"{name} must set `config` to a jaxrestore.config.Config, got {type(config).__name__}"
        )
    return config
