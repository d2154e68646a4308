"""Clipping and the ranks' files know a pipeline's axis by one rule."""

import pytest

from paraminit._compat.torch_dist import pipeline_axis


@pytest.mark.parametrize("name", ["pp", "PP", "outer_pp", "pipeline", "stages"])
def test_a_pipeline_axis_is_named_so_and_is_outside_the_tensors_mesh(name):
    assert pipeline_axis((name, "dp"), ("dp",)) == name
    assert pipeline_axis((name, "dp"), (name, "dp")) is None


def test_other_meshes_have_none():
    assert pipeline_axis(("upper", "dp"), ("dp",)) is None
    assert pipeline_axis(None, None) is None
