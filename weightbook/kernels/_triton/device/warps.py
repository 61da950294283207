"""An instruction that compares values across a warp, for which Triton's language has no word."""

import triton
import triton.language as tl

_COUNT_EARLIER_COPIES = tl.constexpr(
    "{ .reg .b32 same, earlier; match.any.sync.b32 same, $1, -1; mov.u32 earlier, %lanemask_lt;"
    " and.b32 same, same, earlier; popc.b32 $0, same; }"
)


@triton.jit
def earlier_copies(key: tl.tensor) -> tl.tensor:
    """For each of 32 threads, how many of those before it have the same int32 `key`."""
    return tl.inline_asm_elementwise(
        _COUNT_EARLIER_COPIES, "=r,r", [key], tl.int32, is_pure=False, pack=1
    )


# The interpreter cannot run PTX.
if triton.knobs.runtime.interpret:
    _THREADS = 32

    def earlier_copies(key: tl.tensor) -> tl.tensor:
        lane = tl.arange(0, _THREADS)
        copies = (key[:, None] == key[None, :]) & (lane[None, :] < lane[:, None])
        return tl.sum(copies.to(tl.int32), 1)
