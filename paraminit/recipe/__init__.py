"""Describe a job in one recipe (`Config`), and apply it to a model (`prepare`).

A recipe has one *section* for each *step*: norms, low-precision storage, activation checkpointing,
compilation, sharding and materialization. Read prepare.py first: it runs the steps in order, after
checks.py has checked them all. A config file passes through syntax.py (text to plain data),
schema.py (keys), and sections.py with values.py (typed values).
"""
