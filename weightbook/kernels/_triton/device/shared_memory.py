"""Loads and stores at any address in a program's shared memory, the GPU's fast on-chip storage.

Triton's language cannot do that, so each function here is one line of PTX. They are marked as not
pure, which keeps the compiler from dropping or reordering them. An address counts bytes, and a
value has 32 or 64 bits.
"""

import numpy as np
import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 8 .b8 memory[{size}]; mov.u32 $0, memory; }}"


@triton.jit
def allocate(SIZE: tl.constexpr) -> tl.tensor:
    """The address of `SIZE` bytes, with arbitrary contents. A kernel may call this once."""
    return tl.inline_asm_elementwise(_declaration(SIZE), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def publish(address: tl.tensor) -> tl.tensor:
    """Waits for every thread's stores, and gives the same address for loads that are `PURE`.

    The compiler cannot see that it is the same, so it cannot move those loads before the stores.
    """
    tl.debug_barrier()
    return tl.inline_asm_elementwise(
        "mov.u32 $0, $1;", "=r,r", [address], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def load(address: tl.tensor, DTYPE: tl.constexpr, PURE: tl.constexpr = False) -> tl.tensor:
    """`PURE` is for memory that no longer changes. The compiler may then move the load."""
    if DTYPE.primitive_bitwidth == 32:
        bits = tl.inline_asm_elementwise(
            "ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, is_pure=PURE, pack=1
        )
    else:
        bits = tl.inline_asm_elementwise(
            "ld.shared.b64 $0, [$1];", "=l,r", [address], tl.int64, is_pure=PURE, pack=1
        )
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def store(address: tl.tensor, value: tl.tensor) -> None:
    # Triton insists on a result, $0, which stays unused.
    if value.dtype.primitive_bitwidth == 32:
        tl.inline_asm_elementwise(
            "st.shared.b32 [$1], $2;", "=r,r,r", [address, value], tl.int32, is_pure=False, pack=1
        )
    else:
        tl.inline_asm_elementwise(
            "st.shared.b64 [$1], $2;", "=r,r,l", [address, value], tl.int32, is_pure=False, pack=1
        )


# The interpreter cannot run PTX. It runs one program at a time, so one array can stand in.
if triton.knobs.runtime.interpret:
    _memory = np.empty(0, np.uint8)

    def allocate(SIZE: int) -> tl.tensor:
        global _memory
        _memory = np.full(SIZE, 0xA5, np.uint8)
        return tl.full([], _memory.ctypes.data, tl.int64)

    def publish(address: tl.tensor) -> tl.tensor:
        return address

    def load(address: tl.tensor, DTYPE: tl.dtype, PURE: bool = False) -> tl.tensor:
        return tl.load(_pointer(address, DTYPE))

    def store(address: tl.tensor, value: tl.tensor) -> None:
        tl.store(_pointer(address, value.dtype), value)

    def _pointer(address: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        offsets = address.handle.data - _memory.ctypes.data
        if offsets.min() < 0 or offsets.max() >= _memory.size:
            raise IndexError("An address is outside the shared memory that was allocated.")
        return address.to(tl.pointer_type(dtype))
