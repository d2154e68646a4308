import pytest
import torch

from paraminit.base.raw import as_bytes


@pytest.mark.parametrize("rows", [0, 1])
def test_a_column_of_at_most_one_element_is_viewed_as_its_bytes(rows):
    column = torch.arange(4.0 * rows).view(rows, 4)[:, 1]
    assert as_bytes(column).numpy().tobytes() == column.numpy().tobytes()
