"""Argument parsing, logging and error reporting that all commands share."""

import dataclasses
import inspect
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import tyro

from jaxrestore import plugins
from jaxrestore.config import Config, load_config
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.flags import ParsedFlags, parse_flags, split_at_end_of_flags
from jaxrestore.config.loader import resolve_config_path
from jaxrestore.errors import InputError, require
from jaxrestore.runtime import process

HELP_FLAGS = frozenset({"-h", "--help"})
_PLUGIN_HELP = "--plugin FILE: first run a Python file that registers components; repeatable"
_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT


@dataclasses.dataclass(frozen=True)
class _PluginFlags:
    """Flags that are parsed first, because the files that they name define the other flags."""

    plugin: tyro.conf.UseAppendAction[tuple[str, ...]] = ()


@dataclasses.dataclass(frozen=True)
class _ConfigFlags(_PluginFlags):
    config: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Appended so that a repetition can be rejected."""


class _TqdmLogHandler(logging.Handler):
    """Writes records to standard error without overwriting progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(prefix + record.getMessage(), sys.stderr)


def _use_thread_lock_for_progress_bars() -> None:
    """tqdm's default lock is a semaphore, for which Python starts a resource tracker process."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def run_command(
    main: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None
) -> None:
    """Sets up logging and the process, calls `main(argv)`, and exits with its result.

    An `InputError`, `OSError` or `jaxscan.CannotRunError` is printed as one line, with exit code 1.
    """
    for name in ("jaxrestore", "jaxscan"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_TqdmLogHandler()], False
        logger.setLevel(logging.INFO)
    argv = sys.argv[1:] if argv is None else argv
    try:
        if HELP_FLAGS.isdisjoint(argv):
            process.configure_process()
            _use_thread_lock_for_progress_bars()
        sys.exit(main(argv))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ValueError as error:
        from jaxscan import CannotRunError  # Imports JAX.

        if not isinstance(error, CannotRunError):
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        # sys.exit would join worker threads, which can take minutes on a large image.
        os._exit(_INTERRUPTED_EXIT_CODE)


def _load_plugins[T: _PluginFlags](
    flags_class: type[T], argv: Sequence[str]
) -> tuple[T, list[str]]:
    """Runs each `--plugin` file. Returns the parsed `flags_class` and the other arguments."""
    arguments, positional_tail = split_at_end_of_flags(argv)
    flags, remaining = tyro.cli(
        flags_class, args=arguments, prog="jaxrestore", return_unknown_args=True, add_help=False
    )
    for plugin_file in flags.plugin:
        plugins.load(plugin_file)
    return flags, remaining + positional_tail


def parse_options[T: BaseConfig](options: type[T], argv: Sequence[str], name: str) -> T:
    """Loads the plugins, and parses `argv` into the `options` class of the command `name`."""
    _, remaining = _load_plugins(_PluginFlags, argv)
    description = f"{inspect.getdoc(options)}\n\n{_PLUGIN_HELP}"
    return parse_flags(options, remaining, f"jaxrestore {name}", description).config


def _load_base_config(argv: Sequence[str]) -> tuple[Config, list[str]]:
    """Returns the config that `--config` names, and the other arguments."""
    flags, remaining = _load_plugins(_ConfigFlags, argv)
    if not flags.config:
        require(
            HELP_FLAGS.intersection(remaining),
            "--config is required, such as --config demo or --config sidd",
        )
        return Config(), remaining
    require(
        len(flags.config) == 1,
        f"--config is given more than once ({' and '.join(flags.config)}); pass it once",
    )
    config = load_config(flags.config[0])
    workdir = config.workdir or Path("runs", resolve_config_path(flags.config[0]).stem)
    return config.changed({"workdir": workdir}), remaining


def parse_config(argv: Sequence[str], name: str, description: str) -> Config:
    """Loads the config that `--config` names, and applies every other flag as an override."""
    return parse_config_as(Config, argv, name, description).config


def parse_config_as[T: Config](
    config_class: type[T], argv: Sequence[str], name: str, description: str
) -> ParsedFlags[T]:
    """Like `parse_config`, for a `config_class` that can add the options of the command `name`.

    Returns:
        The config, and the dotted keys that flags set.
    """
    config, remaining = _load_base_config(argv)
    program = f"jaxrestore {name} --config FILE"
    description = f"{description}\n\n{_PLUGIN_HELP}"
    return parse_flags(config_class(**vars(config)), remaining, program, description)
