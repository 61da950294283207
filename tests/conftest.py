def pytest_collection_modifyitems(items):
    # tf.test.TestCase has a helper of this name, which is not a test.
    items[:] = [item for item in items if item.name != "test_session"]
