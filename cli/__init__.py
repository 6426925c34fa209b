"""The `speechfleet` command.

`main.py` and `job_commands.py` declare the commands, with the shared options of `options.py`. Those three import only
Typer, which keeps `--help` fast. Each command's code is in the module of its name, and is imported when it runs.
"""
