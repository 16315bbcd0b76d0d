"""Formats a table of methods as Markdown, CSV or LaTeX, with their names escaped."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Collection, Sequence

from jaxrestore.evaluation.published import Column, Method

CAVEAT_MARK = "†"

_COST_HEADINGS = {"params": "Params (M)", "flops": "FLOPs (G)", "seconds": "Seconds"}
"""Keyed by the attribute of `Method`."""
_DECIMALS_BY_METRIC = {"psnr": 2, "mse": 6}
_DEFAULT_DECIMALS = 3
_MIN_MARKDOWN_WIDTH = 3
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_SYNTAX = re.compile(r"[\\|*`<\[&$~]|(?<![^\W_])_|_(?![^\W_])")
"""An underscore inside a word does not start emphasis, so it is not matched."""
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    CAVEAT_MARK: r"$^\dagger$",
}


def escape_formula(name: str) -> str:
    """Prefixes "./" to a name that a spreadsheet would evaluate, such as =1+1.png."""
    return f"./{name}" if name.startswith(_FORMULA_PREFIXES) else name


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    return _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))


def format_markdown_table(cells: Sequence[Sequence[str]]) -> str:
    """Returns the rows of `cells` as an aligned Markdown table. The first row is the header."""
    widths = [max(_MIN_MARKDOWN_WIDTH, *map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def format_heading(column: Column) -> str:
    """Returns a heading such as "cbsd68 sigma 25 PSNR"."""
    return f"{column.test_set or column.benchmark} {column.metric.upper()}"


def _format_score(score: float, metric: str) -> str:
    decimals = _DECIMALS_BY_METRIC.get(metric, _DEFAULT_DECIMALS)
    return f"{score:.{decimals}f}"


def _format_cost(cost: float | None) -> str:
    if cost is None:
        return "-"
    significant_digits = 3 if cost < 100 else 4
    return f"{cost:.{significant_digits}g}"


def _format_run_count(method: Method) -> str:
    """The count differs between columns if, for example, models of several scales share a name."""
    counts = sorted(set(method.run_counts.values()))
    return f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else "".join(map(str, counts))


@dataclasses.dataclass(frozen=True)
class Table:
    """A row for each method, with its costs and its score in each of `columns`."""

    methods: Sequence[Method]
    columns: Sequence[Column]
    lower_is_better: Collection[str] = ()
    """The names of the metrics whose best score is the lowest."""

    @property
    def has_repeated_runs(self) -> bool:
        """Whether any score is the mean of several runs."""
        return any(count > 1 for method in self.methods for count in method.run_counts.values())

    def get_caveats(self, method: Method, column: Column) -> list[str]:
        """Returns why the score is not comparable with the published ones in `column`, if any."""
        has_published = any(other.source and column in other.scores for other in self.methods)
        return method.caveats.get(column, []) if has_published else []

    def is_best(self, method: Method, column: Column) -> bool:
        """Returns whether the rounded score is the best of at least two comparable ones."""
        comparable = [
            other
            for other in self.methods
            if column in other.scores and not self.get_caveats(other, column)
        ]
        if len(comparable) < 2 or method not in comparable:
            return False
        select_best = min if column.metric in self.lower_is_better else max
        best = select_best(other.scores[column] for other in comparable)
        score = method.scores[column]
        return _format_score(score, column.metric) == _format_score(best, column.metric)

    def list_footnotes(self) -> list[str]:
        """Returns the notes that explain the marks in the table, as unescaped text."""
        reasons = dict.fromkeys(
            f"{column.test_set or column.benchmark}: {reason}"
            for method in self.methods
            for column in self.columns
            for reason in self.get_caveats(method, column)
        )
        notes = []
        if self.has_repeated_runs:
            notes.append("Several runs are shown as their mean ± their sample standard deviation.")
        if reasons:
            details = "; ".join(reasons)
            notes.append(f"{CAVEAT_MARK} Not comparable with the published scores. {details}.")
        return notes

    def _get_cost_headings(self) -> dict[str, str]:
        """Returns the entries of `_COST_HEADINGS` that at least one method has a value for."""
        return {
            attribute: heading
            for attribute, heading in _COST_HEADINGS.items()
            if any(getattr(method, attribute) for method in self.methods)
        }

    def _list_headings(self) -> list[str]:
        runs = ["Runs"] if self.has_repeated_runs else []
        costs = self._get_cost_headings().values()
        return ["Method", *runs, *costs, *map(format_heading, self.columns)]

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        def format_cell(method: Method, column: Column) -> str:
            if column not in method.scores:
                return "-"
            text = _format_score(method.scores[column], column.metric)
            if column in method.stds:
                text += f" {escape('±')} {_format_score(method.stds[column], column.metric)}"
            if self.is_best(method, column):
                text = bold_template % text
            return text + escape(CAVEAT_MARK) if self.get_caveats(method, column) else text

        cost_headings = self._get_cost_headings()
        rows = [list(map(escape, self._list_headings()))]
        for method in self.methods:
            name = escape(f"{method.name} (published)" if method.source else method.name)
            costs = [_format_cost(getattr(method, attribute)) for attribute in cost_headings]
            runs = [_format_run_count(method) or "-"] if self.has_repeated_runs else []
            scores = [format_cell(method, column) for column in self.columns]
            rows.append([name, *runs, *costs, *scores])
        return rows

    def to_markdown(self) -> str:
        """Returns the table and its footnotes, with the best scores in bold."""
        table = format_markdown_table(self._format_cells(_escape_markdown, "**%s**"))
        return "\n\n".join([table, *map(_escape_markdown, self.list_footnotes())])

    def to_latex(self) -> str:
        """Returns a `tabular` environment and its footnotes, with the best scores in bold."""
        cells = self._format_cells(_escape_latex, r"\textbf{%s}")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        alignments = "l" + "r" * (len(cells[0]) - 1)
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\hline", header, r"\hline", *rows]
        footnotes = (f"\n{_escape_latex(note)}" for note in self.list_footnotes())
        return "\n".join([*lines, r"\hline", r"\end{tabular}", *footnotes])

    def to_csv(self) -> str:
        """Returns the table with unrounded scores. Deviations and marks have their own columns."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        cost_headings = self._get_cost_headings()
        std_columns = self.columns if self.has_repeated_runs else []
        std_headings = [f"{format_heading(column)} std" for column in std_columns]
        mark_headings = "Source", "Best in", "Not comparable in"
        writer.writerow([*self._list_headings(), *std_headings, *mark_headings])
        for method in self.methods:
            best = [column for column in self.columns if self.is_best(method, column)]
            incomparable = [column for column in self.columns if self.get_caveats(method, column)]
            writer.writerow(
                [
                    escape_formula(method.name),
                    *([_format_run_count(method)] if self.has_repeated_runs else []),
                    *(getattr(method, attribute) for attribute in cost_headings),
                    *(method.scores.get(column) for column in self.columns),
                    *(method.stds.get(column) for column in std_columns),
                    method.source or "measured",
                    "; ".join(map(format_heading, best)),
                    "; ".join(map(format_heading, incomparable)),
                ]
            )
        return buffer.getvalue().rstrip("\n")

    def format_file(self, suffix: str) -> str:
        """Returns the content of a file with the `suffix` .md, .csv or .tex."""
        formatters = {".md": self.to_markdown, ".csv": self.to_csv, ".tex": self.to_latex}
        return formatters[suffix.lower()]() + "\n"
