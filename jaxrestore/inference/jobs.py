"""Decides which files `restore` reads, and the path of each output."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from jaxrestore.errors import InputError, require
from jaxrestore.io import formats
from jaxrestore.io.files import walk_directories
from jaxrestore.io.path_checks import check_output_paths, get_file_id


@dataclasses.dataclass(frozen=True)
class Job:
    """One file to restore."""

    input_path: Path
    output_path: Path

    @property
    def comparison_path(self) -> Path:
        """Where `--side-by-side` writes."""
        return self.output_path.with_name(f"{self.output_path.name}.comparison.png")

    @property
    def is_video(self) -> bool:
        return formats.get_format(self.input_path) is formats.VIDEO

    @property
    def is_in_place(self) -> bool:
        """Whether the output is the input file, under any name."""
        input_id = get_file_id(self.input_path)
        return input_id is not None and input_id == get_file_id(os.path.realpath(self.output_path))


@dataclasses.dataclass
class JobList:
    """The jobs of one command, and the inputs that did not become jobs."""

    jobs: list[Job] = dataclasses.field(default_factory=list)
    skipped_by_reason: dict[str, list[Path]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    directory_errors: list[str] = dataclasses.field(default_factory=list)
    """A message for each directory that could not be listed."""

    def describe_skipped_files(self) -> list[str]:
        """Returns a log line for each reason that files were skipped."""
        return [
            f"Skipping {len(paths)} ({reason}): {', '.join(map(str, paths))}"
            for reason, paths in self.skipped_by_reason.items()
        ]


def _get_output_name(path: Path, format_name: str | None) -> str:
    """A new suffix is appended, not substituted, so that a.jpg and a.png cannot collide."""
    input_format = formats.get_format(path)
    if input_format is formats.VIDEO:
        is_writable = path.suffix.lower() in formats.WRITABLE_VIDEO_SUFFIXES
        return path.name if is_writable else f"{path.name}.mkv"
    if format_name in (None, "same"):
        keeps_format = input_format.dtypes and (format_name == "same" or not input_format.is_lossy)
        format_name = input_format.name if keeps_format else "png"
    return path.name if format_name == input_format.name else f"{path.name}.{format_name}"


def _add_directory(
    job_list: JobList,
    input_root: Path,
    output_root: Path,
    skipped_directory: Path,
    format_name: str | None,
    include_videos: bool,
) -> None:
    directories = list(
        walk_directories(input_root, skipped_directory, job_list.directory_errors.append)
    )
    # A video takes as long as thousands of images, so one among them must be requested.
    has_images = any(formats.filter_image_names(names) for _, names in directories)
    for directory, names in directories:
        output_directory = output_root / directory.relative_to(input_root)
        image_names = set(formats.filter_image_names(names))
        for name in names:
            path, file_format = directory / name, formats.get_format(name)
            is_video = file_format is formats.VIDEO
            if name in image_names or (is_video and (include_videos or not has_images)):
                output_path = output_directory / _get_output_name(path, format_name)
                job_list.jobs.append(Job(path, output_path))
            else:
                reason = file_format.unsupported_reason or "an array among images"
                job_list.skipped_by_reason[reason].append(path)


def _make_file_job(input_path: Path, output_path: Path) -> Job:
    job = Job(input_path, output_path)
    if job.is_video:
        is_writable = output_path.suffix.lower() in formats.WRITABLE_VIDEO_SUFFIXES
        suffixes = ", ".join(formats.WRITABLE_VIDEO_SUFFIXES)
    else:
        is_writable = bool(formats.get_format(output_path).dtypes)
        suffixes = formats.WRITABLE_FORMAT_NAMES
    require(is_writable, f"cannot write {output_path}; end its name in one of {suffixes}")
    return job


def _check_outputs(jobs: list[Job], overwrite: bool, side_by_side: bool) -> None:
    job_by_output: dict[str, Job] = {}
    new_paths = []
    for job in jobs:
        comparison_paths = [job.comparison_path] if side_by_side else []
        for path in job.output_path, *comparison_paths:
            other = job_by_output.setdefault(os.path.realpath(path), job)
            require(
                other is job,
                f"{other.input_path} and {job.input_path} would both be written to {path};"
                " restore them into separate directories",
            )
        may_replace_input = overwrite and job.is_in_place and not job.is_video
        new_paths += comparison_paths if may_replace_input else [job.output_path, *comparison_paths]
    check_output_paths(new_paths, (job.input_path for job in jobs))


def list_jobs(
    inputs: Sequence[Path],
    output: Path,
    format_name: str | None,
    *,
    overwrite: bool,
    include_videos: bool,
    side_by_side: bool,
) -> JobList:
    """Returns a job for each image or video in the files and directories `inputs`.

    Args:
        output: A directory or, for one input file, a file.
        format_name: The value of `--format`. The other arguments are also flags of `restore`.

    Raises:
        InputError: If there is nothing to restore, two outputs collide, or an output would
            replace an input other than its own image under `overwrite`.
    """
    require(inputs, "name at least one file or directory to restore")
    job_list = JobList()
    for path in dict.fromkeys(inputs):
        require(os.path.lexists(path), f"{path} does not exist")
        if len(inputs) == 1 and path.is_file() and output.suffix and not output.is_dir():
            job_list.jobs.append(_make_file_job(path, output))
            continue
        require(not output.is_file(), f"--output {output} is a file; these inputs need a directory")
        if not path.is_dir():
            job_list.jobs.append(Job(path, output / _get_output_name(path, format_name)))
            continue
        require(
            overwrite or path.resolve() != output.resolve(),
            f"{output} is an input; choose another --output, such as {output / 'restored'}",
        )
        output_root = output / path.resolve().name if len(inputs) > 1 else output
        _add_directory(job_list, path, output_root, output, format_name, include_videos)
    if not job_list.jobs:
        summary = f"there are no images in {inputs[0]} (looked for {formats.READABLE_FORMAT_NAMES})"
        details = [*job_list.describe_skipped_files(), *job_list.directory_errors]
        raise InputError("\n".join([summary, *details]))
    _check_outputs(job_list.jobs, overwrite, side_by_side)
    return job_list
