"""Zero-copy exchange with CuPy, JAX and Numba."""

import cupy
import jax
import torch
from numba import cuda

for count in (100, 1 << 24):
    x = torch.ones(count, device="cuda")
    c = cupy.from_dlpack(x)
    c += 1
    back = torch.from_dlpack(c * 2)
    j = jax.dlpack.from_dlpack(x)
    from_jax = torch.from_dlpack(j * 2)
    n = cuda.as_cuda_array(x)
    shared = c.data.ptr == j.unsafe_buffer_pointer() == x.data_ptr()
    print(
        f"> {count}: zero-copy {shared}; means",
        back.mean().item(),
        from_jax.mean().item(),
        n.copy_to_host().mean(),
    )
