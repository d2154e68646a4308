"""Changing a folder's files so that a kill at any moment leaves one whole save on the disk.

This package knows nothing of tensors or ranks. `journal.py` describes the protocol.
"""
