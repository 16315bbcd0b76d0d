"""Restores many files, overlapping their reading and writing with the network."""

import collections
import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxrestore.errors import InputError
from jaxrestore.inference.image_file import RestoreOptions, restore_image_file
from jaxrestore.inference.jobs import Job, JobList
from jaxrestore.inference.video import restore_video
from jaxrestore.runtime.prefetch import prefetch_map

if TYPE_CHECKING:
    from jaxrestore.inference.interface import BaseRestorer

logger = logging.getLogger(__name__)


def _run_job(
    restorer: "BaseRestorer", job: Job, options: RestoreOptions, devices: threading.Semaphore
) -> set[str]:
    if not job.is_video:
        return restore_image_file(restorer, job, options, devices)
    with devices:
        losses = restore_video(
            restorer,
            job.input_path,
            job.output_path,
            quality=options.quality,
            ensemble=options.ensemble,
            strength=options.strength,
        )
    return losses | ({"--side-by-side, which is for images"} if options.side_by_side else set())


def _log_losses(jobs: list[Job], outcomes: list[set[str] | None]) -> None:
    sources_by_loss: dict[str, list[Path]] = collections.defaultdict(list)
    for job, losses in zip(jobs, outcomes, strict=True):
        for name in sorted(losses or ()):
            sources_by_loss[name].append(job.input_path)
    for name, sources in sources_by_loss.items():
        others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        logger.warning("Not preserved from %s%s: %s", sources[0], others, name)


def restore_files(restorer: "BaseRestorer", job_list: JobList, options: RestoreOptions) -> int:
    """Runs the jobs of `job_list`, and returns the number of failures.

    Each failure is logged with its path, and does not stop the other jobs.
    """
    for line in job_list.describe_skipped_files():
        logger.warning("%s", line)
    for line in job_list.directory_errors:
        logger.error("%s", line)
    jobs = [job for job in job_list.jobs if options.overwrite or not job.output_path.exists()]
    if existing_count := len(job_list.jobs) - len(jobs):
        logger.info("Skipping %s outputs that exist; --overwrite replaces them", existing_count)
    devices = threading.Semaphore(restorer.device_count)

    def try_job(job: Job) -> set[str] | None:
        try:
            return _run_job(restorer, job, options, devices)
        except MemoryError:
            logger.error("%s: not enough memory to restore it; crop it", job.input_path)
        except (InputError, OSError) as error:
            logger.error(
                "%s", error if str(job.input_path) in str(error) else f"{job.input_path}: {error}"
            )
        return None

    # One image more than there are devices is being read or written while the others run.
    results = prefetch_map(try_job, jobs, depth=restorer.device_count + 1)
    outcomes = list(tqdm(results, "Restoring", len(jobs), unit="image", disable=None))
    _log_losses(jobs, outcomes)
    failure_count = outcomes.count(None)
    skipped_count = sum(map(len, job_list.skipped_by_reason.values()))
    skipped = f", and skipped {skipped_count} other files" if skipped_count else ""
    logger.info("Restored %s of %s%s", len(jobs) - failure_count, len(jobs), skipped)
    return failure_count + len(job_list.directory_errors)
