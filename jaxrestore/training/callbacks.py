"""Validation, weight export and checkpointing between training steps."""

import logging
import math
from pathlib import Path
from typing import Any

from jaxrestore.data.splits import Splits
from jaxrestore.io import image_writer
from jaxrestore.plugins import Metric
from jaxrestore.training import migrations
from jaxrestore.training.checkpoints import CheckpointSaver
from jaxrestore.training.metrics_logger import MetricsLogger, read_initial_psnr
from jaxrestore.training.step import TrainState
from jaxrestore.training.validation import Scores, Validator
from jaxrestore.training.workdir import COMPARISON_FILE, get_best_weights_path
from jaxrestore.weights.locate import WEIGHTS_FILE
from jaxrestore.weights.serialization import Weights, read_notes

logger = logging.getLogger(__name__)


class TrainingCallbacks:
    """Validates and saves training states, whose arrays must be NumPy arrays.

    Every process makes each call. Only the main process has a `metrics_logger`, and only that
    process writes weights and images to `workdir`.
    """

    def __init__(self, workdir: Path, splits: Splits, metrics_logger: MetricsLogger | None) -> None:
        self._workdir = workdir
        self._splits = splits
        self._config = splits.config
        self._metrics_logger = metrics_logger
        self._validator = Validator(splits)
        self._split_name = "test" if splits.validates_on_test else "validation"
        self._white_level = splits.estimate_white_level()
        self._validation_digest = splits.digest_validation()
        metrics = Metric.parse_list(self._config.validation.metrics)
        self._minimized_metrics = {metric.kind for metric in metrics if not metric.higher_is_better}
        self._best_notes: dict[str, dict[str, Any]] = {}
        for metric in self._config.validation.best:
            if (path := get_best_weights_path(workdir, metric)).exists():
                notes = read_notes(path)
                migrations.add_validation_digest(notes, self._validation_digest)
                self._best_notes[metric] = notes
        self._initial_psnr: float | None = None
        self._latest_scores: Scores = {}
        if metrics_logger:
            self._initial_psnr = read_initial_psnr(workdir, self._validation_digest)

    def is_due(self, step: int) -> bool:
        """Returns whether a validation or a checkpoint is scheduled after `step`."""
        return self._is_validation_due(step) or self._is_checkpoint_due(step)

    def validate_initial_weights(self, state: TrainState) -> None:
        """Scores `state` at step 0, as the baseline of later scores. It selects no best weights."""
        if not self._splits.validation:
            return
        scores = self._validator.compute_scores(self._make_weights(state, {}))
        self._log_scores(0, scores)
        self._initial_psnr = scores.get("psnr")
        if self._metrics_logger:
            self._metrics_logger.log_initial_scores(scores, self._validation_digest)

    def log_psnr_gain(self) -> None:
        """Logs the latest PSNR relative to that of the initial weights, if both are known."""
        initial_psnr, final_psnr = self._initial_psnr, self._latest_scores.get("psnr")
        if initial_psnr is not None and final_psnr is not None:
            logger.info(
                "Gain over the initial weights: %+.2f dB (%s PSNR %.2f dB -> %.2f dB)",
                *(final_psnr - initial_psnr, self._split_name, initial_psnr, final_psnr),
            )

    def validate(self, state: TrainState) -> Scores:
        """Scores `state`, and writes the best weights and the comparison image.

        Returns:
            The scores. They are empty if no validation is due or there are no validation images.
        """
        step = int(state.step)
        if not self._is_validation_due(step):
            return {}
        weights = self._make_weights(state, {})
        scores = self._validator.compute_scores(weights) if self._splits.validation else {}
        if not self._splits.validates_on_test:
            self._update_best_weights(state, scores)
        if self._metrics_logger:
            comparison = self._validator.make_comparison_image(weights)
            self._metrics_logger.log_image(step, comparison)
            image_writer.write_image(self._workdir / COMPARISON_FILE, comparison)
        self._log_scores(step, scores)
        self._latest_scores = scores
        return scores

    def save_checkpoint(self, state: TrainState, saver: CheckpointSaver, is_last: bool) -> None:
        """Saves `state` if a checkpoint is due, if it has a best score, or if `is_last`.

        The save is asynchronous unless `is_last`.
        """
        step = int(state.step)
        best_steps = [int(notes["step"]) for notes in self._best_notes.values()]
        if not (is_last or self._is_checkpoint_due(step) or step in best_steps):
            return
        if self._metrics_logger:
            self._metrics_logger.flush()
        # The weights are written second, because a workdir with weights alone cannot be resumed.
        saver.save(
            state, best_steps, lambda: self.export_weights(state) if self._metrics_logger else None
        )
        if is_last:
            saver.wait()

    def export_weights(self, state: TrainState) -> None:
        """Writes the inference weights of `state` to the workdir's model.safetensors."""
        self._make_weights(state, {}).save(self._workdir / WEIGHTS_FILE)

    def _is_validation_due(self, step: int) -> bool:
        return step % self._config.validation.every == 0 or step == self._config.steps

    def _is_checkpoint_due(self, step: int) -> bool:
        periods = self._config.checkpoint_every, self._config.keep_every, self._config.steps
        return any(period and step % period == 0 for period in periods)

    def _is_best_score(self, metric: str, score: float) -> bool:
        best = self._best_notes.get(metric)
        # Scores on different validation images are not comparable.
        if best is None or best["training"]["validation"] != self._validation_digest:
            return True
        return score < best[metric] if metric in self._minimized_metrics else score > best[metric]

    def _update_best_weights(self, state: TrainState, scores: Scores) -> None:
        for metric in self._config.validation.best:
            if metric in scores and self._is_best_score(metric, scores[metric]):
                weights = self._make_weights(state, scores)
                self._best_notes[metric] = weights.notes
                if self._metrics_logger:
                    weights.save(get_best_weights_path(self._workdir, metric))

    def _log_scores(self, step: int, scores: Scores) -> None:
        if not scores:
            return
        baselines = {"input": scores.get("input_psnr"), "initial weights": self._initial_psnr}
        notes = [f"{name} {psnr:.2f} dB" for name, psnr in baselines.items() if psnr is not None]
        suffix = f" ({', '.join(notes)})" if notes else ""
        psnr = scores.get("psnr", math.nan)
        logger.info("Step %s: %s PSNR %.2f dB%s", step, self._split_name, psnr, suffix)

    def _make_weights(self, state: TrainState, scores: Scores) -> Weights:
        config, config_fields = self._config, self._config.as_dict()
        notes = {
            "step": int(state.step),
            "averaged": state.average is not None,
            **scores,
            "training": {
                "loss": config_fields["loss"],
                "degradation": config_fields["data"]["degradation"],
                "metrics": config_fields["validation"]["metrics"],
                "validation": self._validation_digest,
            },
        }
        _, last_stage = config.get_stage_ranges()[-1]
        image_size = last_stage.crop if config.data.zoom_out else config.data.resize
        variables = state.get_inference_variables()
        return Weights(config.model, variables, config.task, notes, image_size, self._white_level)
