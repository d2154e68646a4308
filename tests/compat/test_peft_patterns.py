"""PEFT still matches a layer with its patterns where we expect."""

import pytest

from paraminit._compat import hf


def test_the_first_pattern_that_matches_whole_parts_wins():
    pytest.importorskip("peft")
    patterns = {"proj": 1, "attn.q_proj": 2, "q_proj": 3}
    assert hf.peft_pattern_value("layers.0.attn.q_proj", patterns, 8) == 2
    assert hf.peft_pattern_value("layers.0.attn.v_proj", patterns, 8) == 8
