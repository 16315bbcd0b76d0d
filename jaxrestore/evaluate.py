"""Score models, or their precomputed outputs, on a benchmark."""

from collections.abc import Sequence

from jaxrestore import cli
from jaxrestore.evaluation.options import ComparisonOptions


def main(argv: Sequence[str]) -> None:
    """Runs the `evaluate` command with the arguments `argv`, and prints the table of scores."""
    options = cli.parse_options(ComparisonOptions, argv, "evaluate")
    from jaxrestore.evaluation import benchmark, comparison

    if options.submission:
        benchmark.write_submission(options.list_runs()[0].options, options.submission)
    else:
        print(comparison.compare_methods(options))


if __name__ == "__main__":
    cli.run_command(main)
