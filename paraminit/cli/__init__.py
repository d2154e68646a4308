"""The `paraminit` command.

Read `commands.py` first: it parses the arguments, and has `plan`, `verify` and `convert`. `run.py`
and `doctor.py` have the other two subcommands, and `models.py` builds the models and batches.
"""
