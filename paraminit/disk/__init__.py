"""Change a folder's files so that a kill at any moment leaves one whole save on the disk.

The work area is the subfolder `.paraminit-save`. Inside it, each save has a stage (a
`StagingFolder`), where new files wait before they move into the folder. A process takes over a
stage by renaming it, which makes the stage's own save fail if that is still running.

This package knows nothing of tensors or ranks. Read `journal.py` first: it describes the protocol.
"""
