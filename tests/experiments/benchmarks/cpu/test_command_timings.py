import subprocess

import pytest

from experiments.benchmarks.cpu.command_timings import Command, measure_command

pytestmark = pytest.mark.slow


def test_measure_command_returns_time_and_peak_memory(tmp_path):
    cost = measure_command(Command("restore --help"), tmp_path, cache_directory="")
    assert cost.seconds > 0
    assert cost.peak_bytes > 1e6


def test_measure_command_raises_with_the_output_of_a_failed_command(tmp_path):
    with pytest.raises(subprocess.SubprocessError, match="does not exist"):
        measure_command(Command("restore missing --output out"), tmp_path, cache_directory="")
