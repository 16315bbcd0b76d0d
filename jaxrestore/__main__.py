"""The entry point of the `jaxrestore` command."""

import importlib
import importlib.metadata
import sys

from jaxrestore import cli
from jaxrestore.errors import InputError
from jaxrestore.runtime import process

COMMANDS = {
    "restore": "restore images and videos: files, or directories of them",
    "preview": "compare models and strengths on a crop of one image",
    "models": "list the bundled models",
    "train": "train a model from a config, or resume a run",
    "evaluate": "score and compare models, or precomputed outputs, on a benchmark",
    "convert": "convert an authors' .pth checkpoint to .safetensors",
    "export": "write a model as an ONNX file or a jax.export program",
    "profile": "count parameters and FLOPs, time a model, or estimate its GPU memory",
    "erf": "plot effective receptive fields and scan orders",
}


def _format_usage() -> str:
    commands = "\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items())
    return (
        "usage: jaxrestore COMMAND [--help]\n       jaxrestore --version\n\n"
        f"State-space image restoration.\n\n{commands}"
    )


def _describe_devices() -> str:
    """Returns the devices that a command would use, or why they cannot be initialized."""
    try:
        process.select_platform()
        import jax

        devices = jax.local_devices()
    except (InputError, RuntimeError) as error:
        return f"unavailable ({error})"
    return f"{devices[0].platform} ({len(devices)} x {devices[0].device_kind})"


def _print_versions() -> None:
    for package in ("jaxrestore", "jax"):
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
            version = "(not installed)"
        print(package, version)
    print("device:", _describe_devices())


def main() -> None:
    """Runs the command that the first argument names."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        module = "list_models" if name == "models" else name  # jaxrestore.models has the networks.
        cli.run_command(importlib.import_module(f"jaxrestore.{module}").main, arguments)
    elif name == "--version":
        _print_versions()
    elif name in cli.HELP_FLAGS:
        print(_format_usage())
    else:
        sys.exit(f"error: there is no command {name!r}\n\n{_format_usage()}")


if __name__ == "__main__":
    main()
