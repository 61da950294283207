# Third-party packages come from the `python3` on PATH. See docs/architecture.md.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

py_library(
    name = "kernels",
    srcs = glob(["weightbook/kernels/**/*.py"]),
)

py_library(
    name = "distribute",
    srcs = glob(["weightbook/distribute/*.py"]) + ["weightbook/_files.py"],
    deps = [":kernels"],
)

py_library(
    name = "clustering",
    srcs = glob(["weightbook/clustering/*.py"]),
    deps = [
        ":distribute",
        ":kernels",
    ],
)

py_library(
    name = "embeddings",
    srcs = glob(["weightbook/embeddings/*.py"]),
    data = glob(["weightbook/embeddings/*.txt"]),
    deps = [":clustering"],
)

py_library(
    name = "export",
    srcs = glob(["weightbook/export/*.py"]),
    deps = [
        ":clustering",
        ":embeddings",
        ":kernels",
    ],
)

py_library(
    name = "compression",
    srcs = glob(["weightbook/compression/*.py"]),
    deps = [
        ":clustering",
        ":export",
    ],
)

py_library(
    name = "weightbook",
    srcs = glob(["weightbook/*.py"]),
    data = ["weightbook/py.typed"],
    imports = ["."],
    deps = [
        ":clustering",
        ":compression",
        ":export",
        ":kernels",
    ],
)

py_library(
    name = "cli",
    srcs = glob(["weightbook/cli/*.py"]) + glob(["_weightbook_*.py"]),
    data = glob(["weightbook/cli/data/*"]),
    deps = [":weightbook"],
)

py_binary(
    name = "command",
    srcs = ["_weightbook_main.py"],
    main = "_weightbook_main.py",
    deps = [":cli"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(["tests/**/*.py"]),
    data = glob([
        "docs/*.md",
        "examples/*.py",
        "tests/embeddings/tfra/**",
        "tests/formats/*_v*/**",
        "tests/kernels/stand_in/*.c",
    ]) + [
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "setup.py",
    ],
    deps = [":cli"],
)

[
    py_test(
        name = path[:-len(".py")],
        size = "large",
        srcs = [path],
        legacy_create_init = False,
        deps = [":test_support"],
    )
    for path in glob(["tests/**/*_test.py"])
]
