"""Before a load, wait for a save that is under way in its folder, or repair a killed save."""

import os
import time
from pathlib import Path

from paraminit.disk import in_place
from paraminit.disk.journal import StagingFolder
from paraminit.disk.lock import PATIENCE_SECONDS, WORK_AREA, locked


def recover_before_load(folder: Path) -> None:
    """Wait for a save to `folder` that is in its last step, or recover one that stopped there."""
    if not os.access(folder / WORK_AREA, os.R_OK) or not _interrupted(folder):
        return
    with locked(folder.resolve()) as is_locked:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(_may_be_running(stage, is_locked) for stage in _interrupted(folder)):
            if time.monotonic() > deadline:  # the machines' clocks disagree
                break
            time.sleep(0.1)
        for stage in map(StagingFolder.taken_over, _interrupted(folder)):
            recover(stage)


def recover(stage: StagingFolder) -> None:
    """Finish or undo a save that has stopped. The caller has acquired the folder's lock."""
    stage.recover()
    in_place.recover(stage)
    stage.discard()


def _interrupted(folder: Path) -> list[StagingFolder]:
    """Return the stages whose saves, running or stopped, have left `folder` incomplete."""
    return [
        stage
        for stage in StagingFolder.all_in(folder)
        if ((journal := stage.journal()) and stage.is_half_way(journal))
        or in_place.lacks_only_companions(stage)
    ]


def _may_be_running(stage: StagingFolder, is_locked: bool) -> bool:
    return stage.may_be_running(is_locked) or in_place.may_be_running(stage, is_locked)
