"""How much of a device's peak its kernels reach. All GPUs, models and plans share these few figures."""

# A GPU's matrix product runs at this share of the peak, plus the time to fetch its operands. It fetches them
# once for each square tile of the result with this side. Fused attention works on far smaller tiles.
TENSOR_CORE_SHARE = 0.92
MATMUL_TILE = 1000
ATTENTION_TILE = 320
# The shares of the peak bandwidth that elementwise kernels and NCCL reach.
MEMORY_SHARE = 0.8
LINK_SHARE = 0.8
# What a GPU takes to start and to drain any kernel.
KERNEL_SECONDS = 3e-6

# A CPU's rates are measured, not its maker's, so its figures are relative to them.
CPU_ATTENTION_SHARE = 0.7
# malloc maps a block of this size anew each time, and its first touch costs as much as so many passes.
CPU_MAPPED_BYTES = 2**25
CPU_PAGE_FAULT_PASSES = 24
