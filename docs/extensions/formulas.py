"""Turns the manual's LaTeX into MathML as it is built, so that browsers draw it with no script."""

import html
import re

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor

# What pymdownx.arithmatex leaves of $...$ (a span) and of $$...$$ (a div), in pages and docstrings alike.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


class Formulas(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.postprocessors.register(ToMathML(md), "formulas", priority=0)  # last, when all the HTML is in place


class ToMathML(Postprocessor):
    def run(self, text: str) -> str:
        return FORMULA.sub(as_mathml, text)


def as_mathml(formula: re.Match[str]) -> str:
    tag, latex = formula.groups()
    mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
    return f'<{tag} class="formula">{mathml}</{tag}>'
