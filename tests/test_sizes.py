import pytest
from hypothesis import given
from hypothesis import strategies as st

from paraminit.base.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("6GiB", 6 * 2**30),
        ("80 GB", 80 * 10**9),
        (" 1.5 mib ", 3 * 2**19),
        ("4.35GB", 4_350_000_000),
        ("2T", 2 * 10**12),
        ("512B", 512),
        ("1_000", 1000),
        (4096, 4096),
        (6e9, 6 * 10**9),
        (0, 0),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1GB", -1, "6 gigs", "1e999GB", 0.5, float("nan"), float("inf")]
)
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        parse_size(text)


@pytest.mark.parametrize("value", [None, True, [1]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="A size is"):
        parse_size(value)


def test_sizes_print_in_binary_units():
    sizes = [0, 1023, 1024, 3 * 2**29, 2**20 - 1, 150 * 2**20, -2048]
    texts = ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "1.00 MiB", "150 MiB", "-2.00 KiB"]
    assert [format_size(size) for size in sizes] == texts


@given(st.integers(0, 2**58))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)
