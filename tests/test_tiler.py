import pytest
from tensor_layouts import Layout, size

from opforge.generator import TVTiler

EXAMPLE = Layout(((2, 4), 4), ((16, 1), 4))


def test_offsets_run_value_first_then_over_the_rest():
    offsets = TVTiler(EXAMPLE, (4, 8)).offsets(Layout((8, 16), (16, 1)), 1)
    assert offsets == [*range(4, 8), *range(68, 72), *range(12, 16), *range(76, 80)]


def test_threads_cover_a_tensor_once_with_modes_beyond_the_tile():
    tiler, layout = TVTiler(EXAMPLE, (4, 8)), Layout((8, 16, 3), (16, 1, 128))
    assert sorted(offset for thread in range(8) for offset in tiler.offsets(layout, thread)) == list(range(384))


def test_the_rest_rounds_up():
    assert size(TVTiler(EXAMPLE, (4, 8)).apply(Layout((7, 17), (17, 1)))) == 32 * 2 * 3


def test_a_tile_mode_may_be_a_layout():
    assert TVTiler(Layout((2, 1), (1, 0)), (Layout(2, 4),)).offsets(Layout(8, 1), 1) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [(Layout((8, 8), (1, 8)), "outside"), (Layout((4, 4), (1, 2)), "overlaps"), (Layout(32, 1), "two modes")],
)
def test_layouts_that_would_miscompute_are_refused(layout, cause):
    with pytest.raises(ValueError, match=cause):
        TVTiler(layout, (4, 8))


def test_a_layout_that_carries_across_modes_is_refused():
    with pytest.raises(ValueError, match=r"straddles|cannot tile"):
        TVTiler(Layout((2, 2), (2, 3)), (4, 8)).apply(Layout((4, 8), (100, 1)))


def test_shared_values_load_but_do_not_store():
    tiler = TVTiler(Layout(((2, 4), 4), ((0, 4), 1)), 16)
    assert "thread / 2 * 4" in tiler.declaration("Load", ["column"])
    with pytest.raises(ValueError, match="cannot store"):
        tiler.declaration("Store", ["column"], stores=True)


@pytest.mark.parametrize(("layout", "vector"), [(Layout((4, 4), (4, 1)), 4), (Layout((4, 4), (1, 4)), 1)])
def test_the_vector_width_comes_from_the_layout(layout, vector):
    assert TVTiler(layout, 16).vector == vector
