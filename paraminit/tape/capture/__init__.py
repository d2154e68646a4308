"""Intercept operators, and decide which to record and which to run at once.

Read recorder.py first: its dispatch mode sees every operator in an `InitContext` block. Then read
dispatch.py, which makes the decision.
"""
