"""Verifies and times the GPU backends on this machine, and writes a JSON report. Run it from a bundle.

It needs a driver. The `sanitizer` step also needs compute-sanitizer, and the `layers` step PyTorch and Triton.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Json = dict[str, Any]

# Far above the rounding of f32 sums, and far below the effect of any wrong formula.
TOLERANCE = 2e-4
# Memcheck gets the whole suite, in even parts that run together. Two more processes take the other runs.
MEMCHECK_PARTS = 8
# Racecheck is slow, so it gets one case for each kernel that shares memory between threads.
RACE_CASES = [
    "expert_glu/q4/fast/33x3",
    "expert_glu/q4/fast/7x2",
    "attention/f16/few-at",
    "attention/q8/prefill-",
    "sample/1x160",
    "group/",
    "matmul/f32/exact/33x160",
    "delta_rule/ragged/4x",
    "select_entries/blocks-of-4",
]
# Preset, weights, then further arguments of `bench`.
MODELS = [
    "qwen3-30b-a3b stored --prompt-tokens 4096",
    "qwen3-30b-a3b stored --prompt-tokens 0 --depth 4096",
    "qwen3-30b-a3b stored --prompt-tokens 0 --streams 32 --new-tokens 32",
    "qwen3-30b-a3b q8 --prompt-tokens 4096",
    "qwen3-30b-a3b q4 --prompt-tokens 4096",
    "granite-3.1-1b-a400m stored --prompt-tokens 4096",
]


def output(*command: str, **environment: str) -> str:
    environment = {**os.environ, "MOE_REQUIRE_CUDA": "1", **environment}
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True, timeout=240, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def json_lines(*command: str) -> list[Json]:
    return [json.loads(line) for line in output(*command).splitlines()]


def results(text: str) -> list[str]:
    return [line for line in text.splitlines() if "passed" in line or "SUMMARY" in line]


def tests(program: str) -> list[str]:
    return results(output(f"./{program}", "--show-output"))


def oracle(backend: str) -> Json:
    """The largest error in a log probability, for each tiny checkpoint. Greedy decoding must match too."""

    def check(case: Path) -> float:
        expected = json.loads((case / "expected.json").read_text())
        model = str(case), "--backend", backend, "--kv", "f32", "--tokens", ",".join(map(str, expected["tokens"]))
        source = ["--source-tokens", ",".join(map(str, expected.get("source_tokens", [])))] * (
            "source_tokens" in expected
        )

        def cli(*arguments: str) -> list[Json]:
            return json_lines("./moe-cli", *arguments, *source)

        found = cli("eval", *model, "--json")[0]["logprobs"]
        errors: list[float] = [abs(a - b) for a, b in zip(found, expected["logprobs"], strict=True)]
        greedy = cli("run", *model, "--json", "--temperature", "0", "--ignore-eos", "-n", str(len(expected["greedy"])))
        if not all(error < TOLERANCE for error in errors) or greedy[0]["tokens"] != expected["greedy"]:
            raise RuntimeError(f"{case.name}: error {max(errors)}, greedy tokens {greedy[0]['tokens']}")
        return max(errors)

    cases = sorted((HERE / "cases").iterdir())
    with ThreadPoolExecutor(6) as pool:
        return dict(zip([case.name for case in cases], pool.map(check, cases), strict=True))


def sanitizer() -> Json:
    def check(name: str) -> list[str]:
        tool, test, *variables = name.split()
        options = "--tool", tool, "--error-exitcode", "9", "--show-backtrace", "no", "--print-limit", "5"
        tests = ["--skip", "conformance"] if test == "shapes" else [test]
        start, environment = time.monotonic(), dict(variable.split("=") for variable in variables)
        try:
            found = results(
                output("compute-sanitizer", *options, "./cuda-tests", "--show-output", *tests, **environment)
            )
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print(f"{name}: {error}", flush=True)
            raise
        print(f"{name}: {found[0]}, {found[-1].strip('= ')} ({time.monotonic() - start:.0f} s)", flush=True)
        return found

    names = [f"memcheck conformance MOE_PART={part}/{MEMCHECK_PARTS}" for part in range(MEMCHECK_PARTS)]
    names += ["memcheck shapes", "racecheck lone_token"]
    names += [f"racecheck conformance MOE_CASES={cases}" for cases in RACE_CASES]
    with ThreadPoolExecutor(MEMCHECK_PARTS + 2) as pool:
        runs = {name: pool.submit(check, name) for name in names}
    if failures := [name for name, run in runs.items() if run.exception()]:
        raise RuntimeError("these failed: " + "; ".join(failures))
    return {name: run.result() for name, run in runs.items()}


def layers() -> Json:
    """One MoE layer, by the peers and by us."""
    machine, *theirs = json_lines(sys.executable, "peers.py")
    cases = json_lines("./cuda-layer-speed")
    for case in cases:
        case |= next(peer for peer in theirs if all(peer[key] == case[key] for key in ("shape", "routing", "tokens")))
        case["speedup"] = min(case["triton"], case["grouped_mm"]) / case["seconds"]
        case["of_bandwidth"] = case["bytes"] / case["seconds"] / machine["bandwidth"]
        case["of_cublas"] = case.get("cublas", 0) / case["seconds"]
        row = "{shape:9}{routing:7}{tokens:6} {us:9.1f} us {speedup:5.2f}x peers {of_bandwidth:4.0%} of bandwidth"
        print((row + " {of_cublas:4.0%} of cuBLAS" * ("cublas" in case)).format(us=1e6 * case["seconds"], **case))
    quantized = json_lines(
        "./cuda-layer-speed",
        *[
            "--weights",
            "fp8,q8,q4,mxfp4,q4_k",
            "--shapes",
            "qwen3,mixtral",
            "--routing",
            "even",
            "--tokens",
            "1,8,4096",
        ],
    )
    return {**machine, "cases": cases, "quantized": quantized}


def models(backend: str) -> list[Json]:
    def bench(preset: str, weights: str, *more: str) -> Json:
        speed = json_lines("./moe-cli", "bench", preset, "--backend", backend, "--weights", weights, *more, "--json")[0]
        print(preset, weights, *more, {key: speed[key] for key in ("prefill_tok_s", "decode_tok_s")}, flush=True)
        return speed

    return [bench(*model.split()) for model in MODELS]


# Checks run together. The other steps follow, one at a time.
CHECKS: dict[str, Callable[[], object]] = {
    "cuda-conformance": partial(tests, "cuda-tests"),
    "cuda-oracle": partial(oracle, "cuda"),
    "cuda-layers-peers": partial(output, sys.executable, "peers.py", "--compile"),
    # With this variable, a missing device is a failure rather than a skip.
    "vulkan-conformance": lambda: results(output("./vulkan-tests", "--show-output", MOE_TEST_UNVALIDATED="1")),
    "vulkan-oracle": partial(oracle, "vulkan"),
}
ALONE: dict[str, Callable[[], object]] = {
    # Beside it, other checks take four times as long.
    "cuda-sanitizer": sanitizer,
    "cuda-layers": layers,
    "cuda-models": partial(models, "cuda"),
    "vulkan-models": partial(models, "vulkan"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=[""], help="run only the steps whose names contain one of these")
    parser.add_argument("--report", type=Path, default=Path("report.json"))
    options = parser.parse_args()
    for packed in HERE.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.with_suffix("").chmod(0o755)
    gpu = output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").strip()
    steps: dict[str, Json] = {}

    def run(name: str, step: Callable[[], object]) -> None:
        if any(wanted in name for wanted in options.steps):
            start, outcome = time.monotonic(), {}
            try:
                outcome["result"] = step()
            except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
                outcome["failure"] = str(error)
            steps[name] = {**outcome, "seconds": round(time.monotonic() - start)}
            print(f"{name}: {outcome.get('failure', 'ok')} ({steps[name]['seconds']} s)", flush=True)

    def save() -> None:
        options.report.write_text(json.dumps({"version": 1, "gpu": gpu, "steps": steps}, indent=1))

    with ThreadPoolExecutor(len(CHECKS)) as pool:
        list(pool.map(run, CHECKS, CHECKS.values()))
    for name, step in ALONE.items():
        save()
        run(name, step)
    save()
    return int(not steps or any("failure" in step for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
