import gc

# Tracing makes many objects and little garbage.
gc.set_threshold(200_000)


def pytest_collection_modifyitems(items):
    # tf.test.TestCase has a helper of this name, which is not a test.
    items[:] = [item for item in items if item.name != "test_session"]
