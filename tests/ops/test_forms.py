import numpy as np

from minidl import ops
from minidl.autodiff import grad


class Claims:
    def __array_function__(self, function, types, args, kwargs):
        return function, types, args


class Declines:
    def __array_function__(self, function, types, args, kwargs):
        return NotImplemented


def test_a_primitive_is_offered_to_each_kind_of_stand_in_among_its_arguments():
    args = np.zeros((2, 3)), Declines(), Claims()
    function, types, given = ops.add_to_rows(*args)
    assert function is ops.add_to_rows
    assert types == (Declines, Claims)
    assert [*map(id, given)] == [*map(id, args)]


def test_boxes_follow_a_primitives_rules(backend):
    table, indices = np.zeros((3, 1), np.float32), np.array([2, 0, 2], np.float32)
    assert grad(lambda table: ops.take_rows(table, indices).sum())(table).tolist() == [[1], [0], [2]]
