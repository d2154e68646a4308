import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paraminit.upcasting import codec
from tests.upcasting.common import E4M3, E5M2, rounded

SCALED = [E4M3, E5M2, torch.float16]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def round_trip(values, storage, dim=0):
    shape = [size if axis == dim else 1 for axis, size in enumerate(values.shape)]
    scales = codec.find_scales(values, shape, storage)
    return codec.decode(codec.encode(values, scales, storage), scales, storage, values.dtype)


@pytest.mark.parametrize("storage", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("left_out", [(), (0x7F,), (0xFF,), (0x7F, 0xFF)])
def test_every_code_decodes_as_torch_does(storage, dtype, left_out):
    codes = torch.tensor([[code for code in range(256) if code not in left_out]], dtype=torch.uint8)
    for exponent in (None, -100, -30, 0, 5):
        scales = None if exponent is None else torch.tensor([[127 + exponent]], dtype=torch.uint8)
        expected = (codes.view(storage).double() * 2.0 ** (exponent or 0)).to(dtype)
        for decode in (codec.decode, codec.decode_traceably):
            actual = decode(codes, scales, storage, dtype)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=150)
@given(
    st.sampled_from(SCALED),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.integers(0, 1),
    st.integers(-60, 60),
    st.integers(0, 1000),
)
def test_values_match_the_definition_and_survive_a_second_trip(
    storage, dtype, shape, dim, exponent, seed
):
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    values = (noise[0] * (4 * noise[1]).exp() * 2.0**exponent).to(dtype)
    once = round_trip(values, storage, dim)
    assert torch.equal(once, rounded(values, storage, dim))
    assert torch.equal(round_trip(once, storage, dim), once)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_weight_of_several_steps_is_scaled_over_whole_channels(dim):
    values = torch.randn(700, 400) * torch.logspace(-3, 3, 700).unsqueeze(1)
    assert torch.equal(round_trip(values, E4M3, dim), rounded(values, E4M3, dim))


@pytest.mark.parametrize("storage", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_the_ends_of_the_range_stay_finite(storage, dtype):
    info = torch.finfo(dtype)
    values = torch.tensor([[info.max, -info.max], [info.tiny, 0], [0, 0]], dtype=dtype)
    once = round_trip(values, storage)
    torch.testing.assert_close(once, values, rtol=0.13, atol=0)
    assert torch.equal(round_trip(once, storage), once)


@pytest.mark.parametrize("storage", SCALED)
def test_nan_and_infinity_stay_visible_and_spare_their_channel(storage):
    once = round_trip(torch.tensor([[torch.nan, torch.inf, -torch.inf, 2.0**-20]]), storage)
    assert once.isfinite().tolist() == [[False, False, False, True]]
    assert once[0, 3] == 2.0**-20
