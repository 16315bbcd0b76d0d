"""Locates and executes config files and plugin files."""

import importlib.machinery
import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType

from jaxrestore.errors import InputError, format_suggestion

_MODULE_PREFIX = "_jaxrestore_file_"


def resolve_config_path(name: str | Path) -> Path:
    """Returns the path of `name`, which is a file or the name of a bundled config.

    Raises:
        InputError: If it is neither.
    """
    if Path(name).is_file():
        return Path(name)
    package_directory = Path(__file__).parents[1]
    root = package_directory.parent
    is_checkout = (root / "kernels" / "jaxscan").is_dir()
    config_directory = root / "configs" if is_checkout else package_directory / "_configs"
    bundled_paths = {path.stem: path for path in sorted(config_directory.rglob("*.py"))}
    stem = Path(name).stem
    if stem in bundled_paths:
        checkout_directory = "configs" / bundled_paths[stem].parent.relative_to(config_directory)
        if Path(name).parent in (Path(), Path("configs"), checkout_directory):
            return bundled_paths[stem]
    raise InputError(
        f"there is no file or bundled config {name}; {format_suggestion(stem, bundled_paths)}"
    )


def _describe_error(error: Exception, name: str | Path, path: Path) -> str:
    """Returns the error's message, after the innermost line of `path` in its traceback."""
    if isinstance(error, InputError):
        message = str(error)
    else:
        message = "".join(traceback.format_exception_only(error)).strip()
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
    location = f"{name}, line {line_numbers[-1]}" if line_numbers else str(name)
    return f"{location}: {message}"


def load_python_file(name: str | Path) -> ModuleType:
    """Executes the file `resolve_config_path(name)` and returns its module.

    The module stays in `sys.modules`, where the annotations of its classes are resolved.

    Raises:
        InputError: For any exception that the file raises, with the line number.
    """
    path = resolve_config_path(name).resolve()
    module_name = f"{_MODULE_PREFIX}{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(
        module_name, path, loader=importlib.machinery.SourceFileLoader(module_name, str(path))
    )
    assert spec
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # Appended, so that sibling files shadow no package.
    try:
        # The loader's bytecode cache can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # User code can raise any exception.
        raise InputError(_describe_error(error, name, path)) from error
    finally:
        sys.path.remove(str(path.parent))
    return module


def has_loaded_python_file() -> bool:
    """Returns whether `load_python_file` has executed any file in this process."""
    return any(name.startswith(_MODULE_PREFIX) for name in list(sys.modules))
