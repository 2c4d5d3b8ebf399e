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


HOSTILE_NAMES = [
    "<img src=x onerror='window.broken=1'>",
    "</script><script>window.broken=1</script>",
    "<!-- {{content}} {i} &amp; \"'\\",
    r"$\frac{1}{$ and $x^2$",
    "line\nbreak\x1b[31m",
    "权重.😀",
    "__proto__",
    "",
]


def oddities():
    """One tensor of each kind that is hard to draw."""
    square, line, spec = pk.Mesh(dp=2, tp=2), pk.Mesh(dp=4), pk.TensorSpec
    patches = {0: [pk.Box((0, 0), (1, 9)), pk.Box((1, 0), (8, 2))], 2: [pk.Box((1, 2), (8, 7))], 3: []}
    return {
        "uneven": spec((10, 6), "float32", pk.Layout(square, ("tp", "dp"))),
        "empty": spec((5, 2), "float32", pk.Layout(line, "dp")),
        "replicated": spec((120,), "bfloat16", pk.Layout(square, "tp")),
        "partial": spec((8, 6), "float32", pk.Layout(square, "dp"), partial="tp"),
        "scalar": spec((), "int64", pk.Layout(square)),
        "nothing": spec((0, 4), "float32", pk.Layout(line, "dp")),
        "tall": spec((128256, 64), "float32", pk.Layout(line.with_ranks([2, 3, 0, 1]), "dp")),
        "experts": spec(
            (4, 16, 3, 32), "float32", pk.Layout(pk.Mesh(ep=2, dp=2, tp=2), "ep", "dp", None, "tp")
        ),
        "irregular": spec((9, 9), "float32", pk.Layout.from_boxes(patches)),
    }


def misfit():
    """A plan with one problem of each kind, beside a tensor that loads."""
    old, new = pk.Layout(pk.Mesh(dp=4), "dp"), pk.Layout(pk.Mesh(dp=3), "dp")
    saved = {
        name: pk.TensorSpec((12, 4), "float32", old) for name in ("fine", "grown", "narrowed", "old_name")
    }
    target = {
        "fine": pk.TensorSpec((12, 4), "float32", new),
        "grown": pk.TensorSpec((16,), "float32", new),
        "narrowed": pk.TensorSpec((12, 4), "bfloat16", new),
        "new_name": pk.TensorSpec((12, 4), "float32", new),
    }
    return pk.plan_load(saved, target)
