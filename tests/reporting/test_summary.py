import shutil
import subprocess

import pytest

from confsens.reporting.summary import (
    KeyValueBlock,
    NumberFormat,
    Summary,
    Table,
    TextBlock,
    Verbatim,
)

TEXT = r"[<b>50%_dose & $x$ #1 {a} ~^ \input *|--!` Γ ≤ 2"
SUMMARY = Summary(
    TEXT,
    [
        KeyValueBlock([(TEXT, TEXT * 5)], TEXT),
        Table([TEXT, "n"], [[TEXT * 3, "1"]] * 80, 1, TEXT),
        Verbatim(["    " + TEXT * 4]),
        TextBlock([TEXT, TEXT], TEXT, is_list=True),
        TextBlock(["One.", "Two."]),
    ],
)


def test_every_block_fits_88_columns():
    assert max(map(len, SUMMARY.as_text().splitlines())) <= 88


def test_paragraphs_are_separated_by_blank_line():
    assert SUMMARY.as_text().endswith("One.\n\nTwo.")


def test_html_is_escaped_in_every_block():
    assert "<b>" not in SUMMARY.as_html()
    assert "&lt;b&gt;50%_dose &amp;" in SUMMARY.as_html()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_without_packages(tmp_path):
    body = SUMMARY.as_latex()
    source = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "summary.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "summary.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert process.returncode == 0, process.stdout.decode(errors="replace")
    assert rb"Overfull \vbox" not in process.stdout


@pytest.mark.parametrize("values", [[1e-7, 2e-7], [1e6 + 1, 1e6 + 2], [0.5001, 0.5002]])
def test_number_format_distinguishes_close_values(values):
    format_number = NumberFormat.from_values(values)
    assert format_number(values[0]) != format_number(values[1])
