"""Times this machine, and prints one line of JSON for each measurement.

    python -m experiments.benchmark scan models [--smoke]

  scan      The selective scan, forward and backward, at every layer shape
  models    Forward passes and training steps of both full-size models
  peak      Forward passes, relative to the CPU's peak rate of matrix multiplication
  host      The input pipeline, checkpoints, metrics and scan orders
  denoiser  The bundled denoiser, beside onnxruntime and bm3d if they are installed
  bundled   The other bundled models
  commands  Each command in a new process, with empty and with filled caches

Times are in seconds: the median, the minimum and the maximum, without compilation. The workloads
are sized for a CPU; use experiments.gpu_check for a GPU.
"""

import argparse
import pkgutil

from jaxrestore.io.files import to_json
from jaxrestore.runtime import process

_PACKAGE = "experiments.benchmarks.cpu"

PART_TARGETS = {
    "scan": f"{_PACKAGE}.network_timings:time_scans",
    "models": f"{_PACKAGE}.network_timings:time_models",
    "peak": f"{_PACKAGE}.network_timings:compare_with_matmul_peak",
    "host": f"{_PACKAGE}.host_timings:time_host_work",
    "denoiser": f"{_PACKAGE}.bundled_timings:time_denoiser",
    "bundled": f"{_PACKAGE}.bundled_timings:time_other_models",
    "commands": f"{_PACKAGE}.command_timings:time_commands",
}
"""Each part's generator of rows, as module:function. The modules import JAX, so they load late."""


def main() -> None:
    """Runs the parts that the command line names."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=PART_TARGETS)
    parser.add_argument("--smoke", action="store_true", help="use minimal workloads, as a test")
    options = parser.parse_args()
    process.select_platform()
    process.disable_malloc_trim()
    import jax  # The platform must be selected first.

    print(to_json({"device": jax.devices()[0].device_kind, "jax": jax.__version__}), flush=True)
    for part in options.parts:
        for row in pkgutil.resolve_name(PART_TARGETS[part])(options.smoke):
            print(to_json(row), flush=True)


if __name__ == "__main__":
    main()
