"""Adapters for training libraries.

`trainers/` implements `enable()`; read its `__init__.py` first. `composer.py` and `mmengine.py`
offer paraminit's norms to those two libraries. Each of the two modules imports its library, so
import only the module that you use.
"""
