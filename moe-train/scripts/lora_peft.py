"""A baseline for speed and memory: the `lora` recipe in PEFT, on two threads.

Usage: lora_peft.py MODEL TEXT STEPS [float32|bfloat16] [eager|grouped_mm]. Prints one JSON object.
The first step is not timed.
"""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 512


def main(name: str, text: Path, steps: int, dtype: str = "float32", experts: str = "grouped_mm") -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    data = torch.tensor(AutoTokenizer.from_pretrained(name)(text.read_text())["input_ids"])
    base = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), experts_implementation=experts)
    config = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(base, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 2e-4, weight_decay=0.0, fused=True)
    ends = []
    for start in torch.randint(len(data) - CONTEXT, (steps,)):
        row = data[None, start : start + CONTEXT]
        model(row, labels=row).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        ends.append(time.perf_counter())
    result = {
        "tok_s": (steps - 1) * CONTEXT / (ends[-1] - ends[0]),
        "trained_parameters": sum(parameter.numel() for parameter in trained),
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
