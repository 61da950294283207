workspace(name = "weightbook")

# Bazel would download these two even for a build that is all Python.
[
    local_repository(
        name = name,
        path = ".bazel/native_rules",
    )
    for name in ("rules_cc", "rules_java")
]
