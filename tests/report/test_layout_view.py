import meshwright as mw
from meshwright import Partial, Replicate, Shard

GRID = mw.ProcessMesh([[0, 1], [2, 3]], ["dp", "<b>tp"])


def test_blocks_form_a_grid():
    view = mw.show_layout((5, 4), GRID, [Shard(1), Shard(0)])
    assert view.columns == ["", "dim 1: 0:2", "dim 1: 2:4"]
    assert view.rows == [["dim 0: 0:3", "rank 0", "rank 2"], ["dim 0: 3:5", "rank 1", "rank 3"]]
    assert str(view).splitlines()[4] == "│ dim 0: 0:3 │ rank 0     │ rank 2     │"


def test_replicas_partials_and_empty_shards():
    assert mw.show_layout((2,), GRID, [Replicate(), Partial()]).rows == [
        ["all", "ranks 0 + 1, 2 + 3"]
    ]
    view = mw.show_layout((1,), GRID, [Shard(0), Replicate()])
    assert view.rows == [["dim 0: 0:1", "ranks 0, 1"], ["dim 0: nothing", "ranks 2, 3"]]


def test_names_stay_text_in_a_notebook():
    page = mw.show_layout((5, 4), GRID, [Shard(1), Shard(0)])._repr_html_()
    assert "&lt;b&gt;tp" in page
    assert "<b>" not in page
    assert page.count("<td") == 4
