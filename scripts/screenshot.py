"""Redraws the explorer's screenshots in docs/images, in a real JupyterLab."""

import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPOSITORY))

from tests.views.browser import WatchedPage, chromium, jupyter_lab, run_command, run_in_kernel  # noqa: E402

OPENING = """
import parakit as pk
from tests.views.examples import *
plan = resharding(pk.Mesh(dp=2, tp=2), pk.Mesh(dp=3), SMOLLM2)
explorer = pk.explore(plan, tensor="0.mlp.down_proj.weight", rank=1)
explorer
"""
AT_SCALE = """
explorer.plan = resharding(pk.Mesh(dp=1024), pk.Mesh(dp=768), LLAMA3_8B)
explorer.selection = {"tensor": "embed_tokens.weight", "rank": 403}
"""
SEARCH = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
import parakit as pk
config = LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
with torch.device("meta"):
    model, ids = LlamaForCausalLM(config), torch.zeros(128, 8192, dtype=torch.int64)
batch = {"input_ids": ids, "labels": ids}
pk.explore(pk.search_plans(model, batch, 64, "h100", param_dtype=torch.bfloat16, keep=8, progress=False))
"""


def main() -> None:
    images = REPOSITORY / "docs" / "images"
    images.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as lab, chromium() as browser:
        page = WatchedPage(
            browser, lab.origin, viewport={"width": 1260, "height": 1300}, device_scale_factor=2
        ).page
        lab.open(page, [SEARCH.strip()])
        run_command(page, "notebook:run-all-cells")
        page.locator(".pk-memory").wait_for(timeout=600_000)
        page.locator(".pk-explorer").screenshot(path=images / "plans.png")

        lab.open(page, [OPENING.strip()])
        run_command(page, "notebook:run-all-cells")
        page.get_by_text("[192:384, 0:1536]").wait_for()
        page.locator(".pk-explorer").screenshot(path=images / "explorer.png")

        run_command(page, "apputils:change-theme", theme="JupyterLab Dark")
        page.wait_for_selector("body[data-jp-theme-light=false]", state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        run_in_kernel(page, AT_SCALE)
        page.get_by_text("(dp=403)").wait_for()
        page.locator(".pk-explorer").screenshot(path=images / "explorer-1024-ranks.png")
    print(f"wrote {images}")


if __name__ == "__main__":
    main()
