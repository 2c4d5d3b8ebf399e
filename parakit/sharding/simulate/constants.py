"""How much of a device's peak its kernels reach. All GPUs, models and plans share these few figures."""

# A GPU's matrix product runs at this share of the peak, plus the time to fetch its operands. It fetches them
# once for each square tile of the result with this side. Fused attention works on far smaller tiles.
TENSOR_CORE_SHARE = 0.92
MATMUL_TILE = 1000
ATTENTION_TILE = 300
# The shares of the peak bandwidth that elementwise kernels and NCCL reach.
MEMORY_SHARE = 0.8
LINK_SHARE = 0.8
# What a GPU takes to start and to drain any kernel.
KERNEL_SECONDS = 3e-6
# The host's work, in plain operations: for one on a DTensor or a split activation, around a collective, and
# in the hooks around a collective of parameters or gradients.
SUBCLASS_CALLS = 4
COLLECTIVE_CALLS = 25
HOOK_CALLS = 100
# With autograd and cold caches, an operation takes the host so many times as long as in a loop.
CALL_IN_A_MODEL = {"cuda": 2, "cpu": 8}

# A CPU's rates are measured, not its maker's, and the figures below are relative to them.
CPU_ATTENTION_SHARE = 0.78
# Its attention skips masked keys only in blocks of this size, and is at half speed with this few.
CPU_KEY_BLOCK = 512
CPU_FEW_KEYS = 32
# A kernel that touches fewer bytes than this finds much of them in a cache, and is so many times as fast.
CPU_CACHED_BYTES = 2**23
CPU_CACHE_GAIN = 1.5
# Some elementwise kernels compute for longer than they read and write: so many times as long.
CPU_SLOW_KERNELS = {
    **dict.fromkeys(("silu", "sigmoid", "sqrt", "rsqrt", "native_layer_norm"), 2),
    **dict.fromkeys(("_softmax", "_log_softmax", "exp", "log", "sin", "cos"), 3),
    **dict.fromkeys(("gelu", "gelu_backward", "masked_fill", "masked_fill_", "where"), 3),
    **dict.fromkeys(("tanh", "_safe_softmax"), 10),
    **dict.fromkeys(("bernoulli_", "normal_", "uniform_"), 20),
}
# malloc maps a block of this size anew each time, and its first touch costs as much as so many passes.
CPU_MAPPED_BYTES = 2**25
CPU_PAGE_FAULT_PASSES = 16
# Gloo gathers and scatters through a new buffer, whose copies cost so many passes.
CPU_STAGING_PASSES = 10
