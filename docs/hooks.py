"""Turns the manual's LaTeX into MathML as it is built, so that browsers draw it with no script."""

import html
import re

from latex2mathml.converter import convert

# What pymdownx.arithmatex leaves of $...$ (a span) and of $$...$$ (a div), in pages and docstrings alike.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    return FORMULA.sub(_as_mathml, content)


def _as_mathml(formula: re.Match[str]) -> str:
    tag, latex = formula.groups()
    mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
    return f'<{tag} class="formula">{mathml}</{tag}>'
