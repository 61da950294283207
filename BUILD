# Third-party packages come from the `python3` on PATH, so activate .venv before running Bazel.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

# The package is one library because importing any part of it runs weightbook/__init__.py, which
# imports the rest. `make lint` checks the order of the packages inside it.
py_library(
    name = "weightbook",
    srcs = glob([
        "_weightbook_*.py",
        "weightbook/**/*.py",
    ]),
    data = glob(
        ["weightbook/**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    imports = ["."],
)

py_binary(
    name = "command",
    srcs = ["_weightbook_main.py"],
    main = "_weightbook_main.py",
    deps = [":weightbook"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "tests/**/*.py",
        "tools/*.py",
    ]),
    data = glob(
        [
            "benchmarks/**",
            "docs/**",
            "examples/**",
            "tests/**",
        ],
        exclude = [
            "**/__pycache__/**",
            "tests/**/*.py",
        ],
    ) + [
        "LICENSE",
        "README.md",
        "constraints-oldest.txt",
        "pyproject.toml",
        "setup.py",
    ],
    deps = [":weightbook"],
)

# One target for each test file, such as //:tests/signatures_test.
[
    py_test(
        name = path[:-len(".py")],
        size = "large",
        timeout = "eternal",  # Some run a whole suite on several workers.
        srcs = [
            "tests/bazel_main.py",
            path,
        ],
        args = [path],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/**/*_test.py"])
]
