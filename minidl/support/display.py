"""Tables of text, for a terminal and for a notebook. The first row is the heading."""


def as_text(rows: list[list[str]]) -> str:
    """The table in aligned columns."""
    first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{name:<{first}}  {shape:<{second}}  {count:>{third}}".rstrip() for name, shape, count in rows)


def html_table(rows: list[list[str]]) -> str:
    """The table as HTML."""
    import html  # which is slow to load

    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="white-space: pre">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
