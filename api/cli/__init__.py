"""The `omnistage` command.

Read main.py first: it parses the arguments that arguments.py declares, and calls one subcommand.
Each subcommand has a file (check.py, chat.py, serve.py, download.py, stage.py) or a package (run/,
bench/). overrides.py applies `--set`, and logs.py writes to standard error.
"""
