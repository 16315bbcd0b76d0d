"""Train a model from a config. Running the same command again resumes the run."""

from collections.abc import Sequence

from jaxrestore import cli
from jaxrestore.config import Config
from jaxrestore.errors import require


def main(argv: Sequence[str]) -> int:
    """Runs `jaxrestore train` with the arguments `argv`, and returns its exit code."""
    config, flag_keys = cli.parse_config_as(Config, argv, "train", __doc__)
    # These import JAX, which --help and an invalid flag do not need.
    from jaxrestore.training.checkpoints import CheckpointStore
    from jaxrestore.training.trainer import train

    is_resuming = config.workdir and CheckpointStore(config.workdir).list_steps()
    if config.init_from and not (config.init_partial or is_resuming):
        model_keys = sorted(key for key in flag_keys if key.partition(".")[0] == "model")
        require(
            not model_keys,
            f"--init-from {config.init_from} determines the architecture, so leave out the --model"
            f" flags or add --init-partial, got {', '.join(model_keys)}",
        )
    return train(config)


if __name__ == "__main__":
    cli.run_command(main)
