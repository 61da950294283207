"""The `weightbook` command on the stand-in GPU, with a few small problems to check."""

import sys

import _weightbook_main

if __name__ == "__main__":
    if sys.argv.pop(1) == "jax":
        sys.modules["tensorflow"] = None
        from jax._src import hardware_utils

        hardware_utils.has_visible_nvidia_gpu = lambda: True  # It looks in /dev.

    from tests.kernels import stand_in
    from weightbook.kernels._selfcheck import problems
    from weightbook.kernels._triton import tile_sizes

    checked = {
        (problem.job, len(problem.operands)): problem
        for problem in problems.to_check()
        if "k=2" not in problem.label and "300" not in problem.label
    }
    timed = {
        (problem.job, len(problem.operands)): problem
        for problem in problems.to_time(64)
        if "k=16" in problem.label or "width" in problem.label
    }
    checked["gather_rows", 2] = timed["gather_rows", 2]  # The last of the others is empty.
    problems.to_check, problems.to_check_on_a_gpu = checked.values, list
    problems.to_time = lambda size: [timed["snap", 2], timed["gather_packed_rows", 3]]
    tile_sizes.alternatives = lambda: {"warps": (4,), "batch": (16,)}
    launches = stand_in.Launches()
    status = _weightbook_main.main()
    print("Launched", *sorted({launch.name for launch in launches}), *launches.faults)
    sys.exit(status)
