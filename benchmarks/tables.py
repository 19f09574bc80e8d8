"""Markdown tables, printed a row at a time so that long runs show progress."""


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))
