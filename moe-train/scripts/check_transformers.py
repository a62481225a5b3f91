"""Checks that transformers and PEFT give the logprobs that moe-cli gives, for what it has trained.

Usage: check_transformers.py MOE_CLI FOLDER... Each folder is a checkpoint or an adapter.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

TOKENS = list(b"To be, or not to be")
# Sums in f32 differ by their order.
TOLERANCE = 2e-4


def check(cli: str, folder: Path) -> bool:
    adapter = folder / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else str(folder)
    model, loading = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, output_loading_info=True)
    arguments = [cli, "eval", base, "--tokens", ",".join(map(str, TOKENS)), "--kv", "f32", "--json"]
    if adapter.exists():
        model = PeftModel.from_pretrained(model, folder)
        arguments += ["--adapter", str(folder)]
    ours = torch.tensor(json.loads(subprocess.check_output(arguments))["logprobs"])
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        theirs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    gap = float((ours - theirs).abs().max())
    strays = [*loading["missing_keys"], *loading["unexpected_keys"]]
    print(f"{folder}: largest difference {gap:.1e}", *strays)
    return gap <= TOLERANCE and not strays


if __name__ == "__main__":
    results = [check(sys.argv[1], Path(folder)) for folder in sys.argv[2:]]
    sys.exit(not all(results))
