import pickle

import pytest

import meshwright as mw
from tests.support import on_ranks


def test_ranks_may_come_in_any_order():
    mesh = mw.ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])
    assert mesh.coordinate(3) == (1, 2)
    assert mesh.coordinate(6) is None
    assert mesh.group((1, 2), [0]) == (5, 3)
    assert mesh[0] == mw.ProcessMesh([2, 4, 5], ["y"])
    assert pickle.loads(pickle.dumps(mesh)) == mesh


@on_ranks(4)
def test_a_name_gives_the_line_of_this_rank():
    mesh = mw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
    assert mesh["tp"].ranks == [(0, 1), (2, 3)][mw.rank() // 2]
    assert mesh["dp"].ranks == [(0, 2), (1, 3)][mw.rank() % 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mw.ProcessMesh([0, 1, 1]), "repeats rank 1"),
        (lambda: mw.ProcessMesh([[0, 1], [2]]), "differ in length"),
        (lambda: mw.ProcessMesh([]), "needs ranks"),
        (lambda: mw.ProcessMesh([0, -1]), "needs ranks"),
        (lambda: mw.ProcessMesh([0.5]), "needs ranks"),
        (lambda: mw.ProcessMesh([0, 1], ["x", "y"]), "has 1 axis"),
        (lambda: mw.ProcessMesh([[0], [1]], ["x", "x"]), "name of its own"),
        (lambda: mw.ProcessMesh([0, 1], ["x"])["y"], r"no axis 'y'.\nUse one of \['x'\]"),
        (lambda: mw.ProcessMesh([0, 1])[2], "does not fit"),
    ],
)
def test_a_bad_mesh_is_refused(make, message):
    with pytest.raises(mw.LayoutError, match=message):
        make()
