"""Reads text and CSV files that list images, or pairs of them."""

import csv
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxrestore.data import naming
from jaxrestore.data.known_datasets import Split
from jaxrestore.data.naming import Role, normalize_name, parse_directory_path
from jaxrestore.data.sources import FileImage, ImagePair, ImageSource
from jaxrestore.errors import InputError, require
from jaxrestore.io import formats

type ListedImage = tuple[str, ImageSource]
"""A path as the list spells it, and the image that it refers to."""

_META_INFO = re.compile(r"\s+\(\d+, ?\d+(, ?\d+)?\)(\s+\d+)?$")
"""The shape and the optional compression level that BasicSR writes after a file name."""
_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")
_DELIMITERS = ",;\t| "
_SAMPLE_ROW_COUNT = 100
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "phase")
_ROLE_RANKS: dict[Role | None, int] = {"input": -1, "target": 1}
_HEADER_ADVICE = "add a header row that names the columns, such as input,target or target,input"

logger = logging.getLogger(__name__)


class _FileResolver:
    """Finds listed files, whatever the Unicode normalization form or letter case of the list."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.find_file = functools.cache(self._find_file)
        self._index_directory = functools.cache(self._read_directory)

    @staticmethod
    def _read_directory(directory: str) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {}
        for name in os.listdir(directory) if os.path.isdir(directory) else ():
            entries.setdefault(normalize_name(name), []).append(name)
        return entries

    def _resolve_path(self, path: str) -> str | None:
        if os.path.exists(path):
            return path
        parent, name = os.path.split(path)
        if not (directory := parent != path and self._resolve_path(parent)):
            return None
        if os.path.exists(exact := os.path.join(directory, name)):
            return exact
        matches = self._index_directory(directory).get(normalize_name(name), [])
        return os.path.join(directory, matches[0]) if len(matches) == 1 else None

    def _find_file(self, text: str) -> ListedImage | None:
        name = text.strip('"').replace("\\", "/")
        if not name or "\0" in name:
            return None
        path = self._resolve_path(os.path.join(self.directory, os.path.expanduser(name)))
        return (name, FileImage(path)) if path and os.path.isfile(path) else None

    def find_pairs(self, text: str) -> list[list[ListedImage]]:
        """Splits at every separator, since an unquoted name may contain spaces or commas."""
        return [
            [first, second]
            for separator in _SEPARATOR.finditer(text)
            if (first := self.find_file(text[: separator.start()]))
            and (second := self.find_file(text[separator.end() :]))
        ]


@dataclasses.dataclass(frozen=True)
class _Row:
    line_number: int
    text: str
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def _read_lines(list_path: Path) -> list[str]:
    import charset_normalizer

    # threshold=inf: paths are not prose, so their punctuation must not disqualify an encoding.
    decoded = charset_normalizer.from_path(
        list_path, threshold=float("inf"), cp_isolation=_ENCODINGS
    ).best()
    require(decoded is not None, f"{list_path} is not a text file; expected a list in UTF-8")
    return [_META_INFO.sub("", line.strip(" \ufeff\x1a")) for line in str(decoded).splitlines()]


def _parse_rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """Yields the rows that are not blank. A quoted cell may span several lines."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    while start < len(lines):
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:  # An unclosed quote. The row is then reported as naming no file.
            cells = [lines[start]]
        text = lines[start].strip().strip(",;").strip()
        if any(cells) and (text or reader.line_num > start + 1):
            yield _Row(start + 1, text, cells)
        start = reader.line_num


class _Table:
    """A list's data rows, and the title, comment and header rows that precede them."""

    def __init__(self, list_path: Path, root: Path | None) -> None:
        self.list_path = list_path
        self.resolver = _FileResolver((root or list_path.parent).absolute())
        find_file, lines = self.resolver.find_file, _read_lines(list_path)

        def count_files(delimiter: str) -> int:
            rows = _parse_rows(lines[:_SAMPLE_ROW_COUNT], delimiter)
            return sum(bool(find_file(cell)) for row in rows for cell in row.cells)

        def join_split_path(row: _Row) -> _Row:
            """Undoes the splitting of a line that is one path containing the delimiter."""
            is_one_path = any(row.cells[1:]) and row.text not in row.cells and find_file(row.text)
            return dataclasses.replace(row, cells=[row.text]) if is_one_path else row

        rows = list(map(join_split_path, _parse_rows(lines, max(_DELIMITERS, key=count_files))))
        start = next((index for index, row in enumerate(rows) if self._is_data_row(row)), 0)
        self.preamble = rows[:start]
        # Concatenated files repeat their header.
        preamble_cells = [row.cells for row in self.preamble]
        self.rows = [
            row for row in rows[start:] if not row.is_comment and row.cells not in preamble_cells
        ]
        # A footer, such as a spreadsheet's row of totals, contains no path.
        while self.rows and not (self._is_data_row(last := self.rows[-1]) or "/" in last.text):
            self.rows.pop()
        require(self.rows, f"{list_path} lists no image files")
        self.file_columns = sorted(
            {index for row in self.rows for index, cell in enumerate(row.cells) if find_file(cell)}
        )
        self.header = self._find_header()

    def _is_data_row(self, row: _Row) -> bool:
        """A row whose images are missing is a data row too, so that it is reported."""
        return not row.is_comment and bool(
            any(map(self.resolver.find_file, row.cells))
            or formats.filter_image_names([*row.cells, *_SEPARATOR.split(row.text)])
        )

    def _find_header(self) -> _Row | None:
        candidates = []
        for row in self.preamble:
            cells = [row.cells[0].lstrip("# "), *row.cells[1:]]
            if cells[0] == "" and len(cells) > len(self.rows[0].cells):  # "# input target"
                cells = cells[1:]
            header = dataclasses.replace(row, cells=cells)
            names = [header.get_cell(index) for index in self.file_columns]
            roles = set(map(naming.infer_role, names)) - {None}
            is_aligned = len(cells) <= len(self.rows[0].cells) and len(roles) == 2
            if all(names) and (is_aligned or not row.is_comment):
                candidates.append((len(roles), row.line_number, header))
        return max(candidates)[2] if candidates else None

    def get_location(self, row: _Row) -> str:
        return f"{self.list_path}, line {row.line_number}"

    def get_files(self, row: _Row, columns: list[int]) -> list[ListedImage]:
        files = (self.resolver.find_file(row.get_cell(index)) for index in columns)
        return list(filter(None, files))

    def get_split(self, row: _Row) -> Split | None:
        for index, name in enumerate(self.header.cells if self.header else []):
            is_split_column = name.lower() in _SPLIT_COLUMNS
            if is_split_column and (split := parse_directory_path(row.get_cell(index)).split):
                return split
        return None


def iterate_listed_paths(list_path: Path, root: Path | None = None) -> Iterator[str]:
    """Yields every existing file that the list names, in any column."""
    table = _Table(list_path, root)
    for row in table.rows:
        for files in (
            table.get_files(row, table.file_columns),
            *table.resolver.find_pairs(row.text),
        ):
            yield from (image.name for _, image in files)


def read_image_list(list_path: Path, root: Path | None = None) -> list[ImagePair]:
    """Returns each listed image as the target of a pair without inputs.

    Args:
        list_path: A text or CSV file with one image on each line.
        root: The base of relative paths. By default, the directory of the list.

    Raises:
        InputError: If the list is empty, or a line names two files or no existing file.
    """
    table, pairs = _Table(list_path, root), []
    for row in table.rows:
        files = table.get_files(row, table.file_columns)
        is_pair = not table.resolver.find_file(row.text) and table.resolver.find_pairs(row.text)
        require(
            len(files) < 2 and not is_pair,
            f"{table.get_location(row)} has two files, expected one; pass a list of pairs as the"
            " inputs, with no targets",
        )
        require(
            files,
            f"{table.get_location(row)}: there is no file {row.text} in {table.resolver.directory}",
        )
        name, image = files[0]
        pairs.append(ImagePair(name, (), image, table.get_split(row)))
    return pairs


def read_file_list(list_path: Path, root: Path | None = None) -> list[ListedImage]:
    """Returns the name and the image of each line. See `read_image_list` for the arguments."""
    return [(pair.name, pair.images[-1]) for pair in read_image_list(list_path, root)]


def _select_named_columns(table: _Table) -> list[int] | None:
    """Returns the indices of the input and target columns, if the header determines them."""
    if not table.header or len(table.file_columns) < 2:
        return None
    names = {index: table.header.get_cell(index) for index in table.file_columns}

    def find_columns(role: Role) -> list[int]:
        exact = [index for index, name in names.items() if name.lower() == role]
        return exact or [index for index, name in names.items() if naming.infer_role(name) == role]

    inputs, targets = find_columns("input"), find_columns("target")
    others = [index for index in names if index not in inputs + targets]
    # A named column whose files are all missing must not be replaced by another column.
    for index, name in enumerate(table.header.cells):
        if index not in names and formats.filter_image_names([table.rows[0].get_cell(index)]):
            role = naming.infer_role(name)
            if role == "input" and not inputs:
                inputs = [index]
            elif role == "target" and not targets:
                targets = [index]
    if not (inputs or targets or any(map(naming.is_ambiguous_name, names.values()))):
        return None
    if not inputs and len(others) > 1:
        others = [index for index in others if naming.is_ambiguous_name(names[index])]
    require(
        (inputs or targets) and len(inputs or others) == len(targets or others) == 1,
        f"{table.get_location(table.header)}: cannot determine which of the columns"
        f" {', '.join(names.values())} is the input and which is the target; name them input and"
        " target",
    )
    return [(inputs or others)[0], (targets or others)[0]]


def _read_pair(table: _Table, row: _Row, columns: list[int], is_named: bool) -> list[ListedImage]:
    files, location = table.get_files(row, columns), table.get_location(row)
    if len(files) == 2:
        return files
    candidates = [] if is_named else table.resolver.find_pairs(row.text)
    require(len(candidates) < 2, f"{location} can be parsed in two ways; quote each path")
    require(
        candidates or not table.resolver.find_file(row.text),
        f"{location} has an input without a target; add the target to the line, or pass the"
        " targets separately",
    )
    if not candidates:
        raise InputError(
            f"{location}: {row.text} does not name two files that exist in"
            f" {table.resolver.directory}"
        )
    return candidates[0]


def _get_distinct_parts(name: str, other_name: str) -> list[str]:
    """Returns the components of `name` that `other_name` lacks, with the file's stem last."""
    parts, other_parts = (
        normalize_name(os.path.splitext(path)[0]).split("/") for path in (name, other_name)
    )
    directories = [part for part in parts[:-1] if part not in other_parts[:-1]]
    stem = "" if parts[-1] == other_parts[-1] else parts[-1]
    return [*directories, stem]


def _rank_path(parts: list[str]) -> int:
    """Returns -1 if the path components name an input, 1 if they name a target, and else 0."""
    *directories, stem = parts
    roles = [*map(naming.infer_role, reversed(directories)), naming.infer_file_role(stem)]
    return _ROLE_RANKS.get(next(filter(None, roles), None), 0)


def _is_target_first(table: _Table, rows: list[list[ListedImage]]) -> bool:
    """Infers the column order from the paths. BasicSR's lists have the target first."""
    for row in table.preamble:  # A header whose delimiter differs from that of the data rows.
        roles = [naming.infer_role(word) for word in _SEPARATOR.split(row.text.lstrip("# "))]
        if roles in (["input", "target"], ["target", "input"]):
            return roles[0] == "target"
    paths = [
        (_get_distinct_parts(name, other_name), _get_distinct_parts(other_name, name))
        for (name, _), (other_name, _) in rows
    ]
    differences = {_rank_path(first) - _rank_path(second) for first, second in paths} - {0}
    require(
        len({difference > 0 for difference in differences}) < 2,
        f"{table.list_path} has the target first on some lines and last on others; put each input"
        " first, under the header row input,target",
    )
    if differences:
        return differences.pop() > 0
    for first, second in paths:
        # The default order is input first, which only these names can contradict.
        ambiguous = [name for name in first if naming.is_ambiguous_name(name, "target")]
        ambiguous += [name for name in second if naming.is_ambiguous_name(name, "input")]
        if ambiguous:
            raise InputError(
                f"{table.list_path}: cannot determine which column is the target, because"
                f" {ambiguous[0]!r} can name degraded or clean images; {_HEADER_ADVICE}"
            )
    return False


def read_pair_list(list_path: Path, root: Path | None = None) -> list[ImagePair]:
    """Returns the pairs of a list that has an input and its target on each line.

    The header row determines which column is which, or else the paths do.

    Args:
        list_path: A text or CSV file.
        root: The base of relative paths. By default, the directory of the list.

    Raises:
        InputError: If a line does not name two existing files, or the column order is ambiguous.
    """
    table = _Table(list_path, root)
    named_columns = _select_named_columns(table)
    columns = named_columns or table.file_columns
    require(len(columns) <= 2, f"{list_path} has {len(columns)} columns of files; {_HEADER_ADVICE}")
    rows = [_read_pair(table, row, columns, bool(named_columns)) for row in table.rows]
    if not named_columns and _is_target_first(table, rows):
        rows = [files[::-1] for files in rows]
    pairs = [
        ImagePair(name, (image,), target, table.get_split(row))
        for row, ((name, image), (_, target)) in zip(table.rows, rows, strict=True)
    ]
    (input_name, _), (target_name, _) = rows[0]
    logger.info(
        "%s pairs in %s, such as the input %s with the target %s",
        len(rows),
        list_path,
        input_name,
        target_name,
    )
    return pairs
