"""Markdown, LaTeX and CSV tables."""

from jaxrestore.evaluation.published import Column, Method
from jaxrestore.evaluation.tables import Table

COLUMN = Column("sidd", "", "psnr")


def test_table_escapes_names_and_marks_only_comparable_score_as_best():
    methods = [
        Method("old", {COLUMN: 30}, source="eamamba-2"),
        Method("[a]|*b*\n<c>_", {COLUMN: 31}),
        Method(r"50% & \x_{y}", {COLUMN: 40}, caveats={COLUMN: ["with a self-ensemble"]}),
    ]
    table = Table(methods, [COLUMN])
    markdown, latex = table.to_markdown(), table.to_latex()
    assert r"| \[a]\|\*b\* \<c>\_" in markdown
    assert "**31.00**" in markdown
    assert r"50\% \& \textbackslash{}x\_\{y\} & 40.00$^\dagger$ \\" in latex
    assert r"{[}a]\textbar{}{*}b{*} \textless{}c\textgreater{}\_ & \textbf{31.00}" in latex
    assert "**40.00**" in Table(methods[1:], [COLUMN]).to_markdown()
