"""The GPU bundle's time limits and report, on shell commands. Run it with `xtask/gpu` on PYTHONPATH."""

import json
import os
import signal
import tempfile
import time
import unittest
from collections.abc import Callable
from functools import partial
from pathlib import Path

from steps import INTERRUPTED, Json, Step, Steps, run_rounds


def shell(*scripts: str) -> Callable[[Step], None]:
    return lambda step: step.parts({script: partial(step.output, "sh", "-c", script) for script in scripts})


class Rounds(unittest.TestCase):
    def report(self, rounds: list[tuple[float, Steps]], seconds: float) -> Json:
        self.addCleanup(INTERRUPTED.clear)
        start, folder = time.monotonic(), Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.assertFalse(run_rounds(rounds, folder, folder / "report.json", seconds))
        self.assertLess(time.monotonic() - start, 500)
        steps: Json = json.loads((folder / "report.json").read_text())["steps"]
        return steps

    def test_a_step_that_hangs_or_fails_costs_no_other_its_result(self) -> None:
        # The shell's child keeps the pipe open.
        hanging = {"hangs": shell("sleep 600; true", "echo never")}
        later = {"fails": shell("echo why >&2; exit 3", "cat report.json"), "works": shell("echo yes")}
        steps = self.report([(1, hanging), (999, later)], 300)
        self.assertEqual([step["outcome"] for step in steps.values()], ["cut off", "failed", "ok"])
        failed, midway = steps["fails"]["parts"].values()
        self.assertIn("ended with 3:\nwhy", failed["failure"])
        self.assertEqual(json.loads(midway["result"])["steps"]["hangs"], steps["hangs"])
        self.assertEqual(steps["works"]["parts"]["echo yes"]["result"], "yes\n")

    def test_a_signal_cuts_off_all_that_is_left(self) -> None:
        stopping = shell("true", f"kill -{signal.SIGTERM.value} {os.getpid()}; sleep 600")
        steps = self.report([(1, {"first": stopping}), (1, {"second": shell("true")})], 6000)
        outcomes = [part["outcome"] for step in steps.values() for part in step["parts"].values()]
        self.assertEqual(outcomes, ["ok", "cut off", "cut off"])


if __name__ == "__main__":
    unittest.main()
