import gc
from unittest import mock

import pytest

# Tracing makes many objects and little garbage.
gc.set_threshold(200_000)


def pytest_collection_modifyitems(items):
    # tf.test.TestCase has a helper of this name, which is not a test.
    items[:] = [item for item in items if item.name != "test_session"]


@pytest.fixture(autouse=True, scope="session")
def reused_converters():
    """Each export starts a converter, which imports TensorFlow. Here the next export gets it too.

    The examples and the commands run in processes of their own, and so start theirs as a user's do.
    """
    from weightbook._isolated import Child

    idle, spawn, end = {}, Child._spawn, Child.__exit__

    def take(child):
        if (earlier := idle.pop(child._recipe[1], None)) is None:
            return spawn(child)
        child._output.close()
        child._output = earlier._output
        return earlier._process

    def keep(child, *exception):
        name = child._recipe[1]
        if name.endswith("Converter") and name not in idle and child._process and not exception[0]:
            idle[name] = child
        else:
            end(child)

    with mock.patch.multiple(Child, _spawn=take, __exit__=keep):
        yield
    for child in idle.values():
        end(child)
