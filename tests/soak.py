"""Kill every stage's workers at random moments, and compare the end with an undisturbed run's.

python tests/soak.py --kills 200
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import SMALL_DIGITS, Command, outputs

import proxygen
from proxygen.pipeline.steps import read_pipeline
from proxygen.settings.common import Sharded
from proxygen.settings.pipelines import Run

OVERRIDES = [*SMALL_DIGITS, "sample.count=1000", "sample.shard_size=25", "generator.width=8"]
OVERRIDES += ["train.steps=30", "train.checkpoint_every=4", "generator.checkpoint_every=3"]
OVERRIDES += ["evaluate.shard_size=5", "evaluate.attack_steps=10", "proxy.min_confidence=0"]


def start(root, out, step, workers):
    arguments = [
        "run",
        "digits",
        *(f"--set={each}" for each in OVERRIDES),
        "--out",
        out,
        "--only",
        step.name,
    ]
    if not isinstance(step.settings, Sharded):
        return [Command(root / "log0", *arguments)]
    return [
        Command(root / f"log{index}", *arguments, f"--set={step.name}.worker={index}/{workers}")
        for index in range(workers)
    ]


def soak(root, kills, seed):
    """Returns how often each stage was killed. Only signals that ended a process count."""
    chance, killed, seconds = random.Random(seed), Counter(), {}
    steps = read_pipeline(Run(pipeline="digits", set=OVERRIDES, out=root)).values()
    for step in steps:
        (command,) = start(root, root / "undisturbed", step, 1)
        began = time.monotonic()
        assert command.wait() == 0, command.err
        seconds[step.name] = time.monotonic() - began
    expected = outputs(root / "undisturbed")

    while killed.total() < kills:
        out = Path(tempfile.mkdtemp(dir=root))
        for step in steps:
            # After this many kills a stage may finish, so that the later ones get their share.
            for remaining in range(min(5, -(-kills // len(steps))), -1, -1):
                commands = start(root, out, step, chance.randint(1, 3))
                if remaining:
                    time.sleep(chance.uniform(0, 0.8 * seconds[step.name]))
                    victim = chance.choice(commands).process
                    if victim.is_alive():
                        os.kill(victim.pid, signal.SIGKILL)
                statuses = [command.wait() for command in commands]
                assert set(statuses) <= {0, -signal.SIGKILL}, [command.err for command in commands]
                killed[step.name] += statuses.count(-signal.SIGKILL)
                if not any(statuses):
                    break
        assert outputs(out) == expected
        assert proxygen.verify(dir=out).to_redo == 0
        leftovers = list(out.rglob(".?*.partial"))
        assert not leftovers, leftovers
    return killed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = soak(Path(scratch), options.kills, options.seed)
    print(f"{counts.total()} kills, and every file equals the undisturbed run's: {dict(counts)}")
