"""Decoder-shaped specs and plans, for the tests, the benchmark and the screenshot."""

import parakit as pk

SMOLLM2 = {"layers": 30, "width": 576, "hidden": 1536, "keys": 192, "vocabulary": 49152, "tied": True}
LLAMA3_8B = {"layers": 32, "width": 4096, "hidden": 14336, "keys": 1024, "vocabulary": 128256, "tied": False}


def decoder(mesh, *, layers, width, hidden, keys, vocabulary, tied, dtype="float32"):
    """FSDP over "dp", with tensor parallelism on the MLPs if the mesh has "tp"."""
    rows = up = down = pk.Layout(mesh, "dp")
    if "tp" in mesh.axis_names:
        up, down = pk.Layout(mesh, ("tp", "dp")), pk.Layout(mesh, "dp", "tp")
    block = {
        "self_attn.q_proj": ((width, width), rows),
        "self_attn.k_proj": ((keys, width), rows),
        "self_attn.v_proj": ((keys, width), rows),
        "self_attn.o_proj": ((width, width), rows),
        "mlp.gate_proj": ((hidden, width), up),
        "mlp.up_proj": ((hidden, width), up),
        "mlp.down_proj": ((width, hidden), down),
        "input_layernorm": ((width,), rows),
        "post_attention_layernorm": ((width,), rows),
    }
    modules = {
        "model.embed_tokens": ((vocabulary, width), rows),
        **{f"model.layers.{n}.{name}": value for n in range(layers) for name, value in block.items()},
        "model.norm": ((width,), rows),
        "lm_head": ((vocabulary, width), rows),
    }
    specs = {f"{name}.weight": pk.TensorSpec(shape, dtype, at) for name, (shape, at) in modules.items()}
    return pk.ModelSpecs(specs, ties={"lm_head.weight": "model.embed_tokens.weight"} if tied else {})


def resharding(saved_mesh, target_mesh, sizes):
    return pk.plan_load(decoder(saved_mesh, **sizes), decoder(target_mesh, **sizes))
