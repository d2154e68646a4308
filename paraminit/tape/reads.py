"""When recorded values last reached Python, beyond which the tape cannot follow them."""

from typing import NamedTuple

import torch

from paraminit._compat.frames import Site, user_site
from paraminit.tape.nodes import Blank, Node

_last_asked = 0


class Read(NamedTuple):
    time: int
    site: Site


def now() -> int:
    """A time that later reads can be told from."""
    global _last_asked
    _last_asked = Blank(torch.uint8, 0).time
    return _last_asked


class Reads:
    def __init__(self) -> None:
        self._reads: dict[int, Read] = {}  # by a node's time, so that the node can be freed

    def note(self, node: Node) -> None:
        """It counts for all that the node is made from, but for each only once between `now`s."""
        read, todo = Read(_last_asked + 1, user_site()), [node]
        while todo:
            node = todo.pop()
            if (last := self.last(node)) is None or last.time < read.time:
                self._reads[node.time] = read
                todo += node.parents()

    def last(self, node: Node) -> Read | None:
        return self._reads.get(node.time)
