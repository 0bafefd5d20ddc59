"""The tables of the command line's arguments, from their help texts."""

from argparse import Action

from omnistage.cli.arguments import parsers

from .markdown import table


def flags(command: str | None = None) -> str:
    """Return one command's own arguments, or without a command those that all of them take.

    A help text that ends in "(default: ...)" gives that part to the column for defaults."""
    rows = {
        name: [_row(action) for action in parser._actions if action.dest != "help"]
        for name, parser in parsers()[1].items()
    }
    shared = [row for row in rows["run"] if all(row in each for each in rows.values())]
    own = [row for row in rows[command] if row not in shared] if command else shared
    return table(("Argument", "Default", "Meaning"), own)


def _row(action: Action) -> tuple[str, str, str]:
    value = f"{action.metavar or ''}{' …' * (action.nargs == '*')}"
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    if not action.help:
        raise LookupError(f"the argument {usage} has no help text")
    meaning, _, default = (action.help % vars(action)).partition(" (default: ")
    words = (f"`{word}`" if word[0] == "$" else word for word in default.removesuffix(")").split())
    return f"`{usage}`", " ".join(words), meaning[0].upper() + meaning[1:]
