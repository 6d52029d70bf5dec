"""All that is to be measured on a GPU, most valuable first, written to OUT/results.md.

It stops after --minutes with status 75. Run it again and it goes on.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
import traceback
from functools import cached_property, partial
from pathlib import Path

import torch

import proxygen
from benchmarks import recipes
from benchmarks.harness import print_header
from proxygen.pipeline.steps import read_pipeline
from proxygen.progress import log_to_stderr
from proxygen.settings.pipelines import Run
from proxygen.store.folder import Folder
from proxygen.store.receipts import busy_seconds

PIPELINE = "cifar10-fast"
STOPPED = 75
# The least on which every stage does some work. Labellers at chance would be refused.
REHEARSAL = {"generator.steps": 2, "generator.batch_size": 2, "samples.count": 40}
REHEARSAL |= {"samples.sampler": "unipc", "samples.steps": 2, "proxy.min_confidence": 0}
REHEARSAL |= {"fit_classifier.arch": "tiny", "fit_classifier.steps": 100, "proxy.agreement": False}
REHEARSAL |= {"model.arch": "tiny", "model.steps": 4, "model.batch_size": 8}
REHEARSAL |= {"model.validation_count": 4, "evaluate.count": 2}


class Pieces:
    """Each prints its results, and can be stopped and run again."""

    def __init__(self, options):
        self.options, self.out, self.run = options, options.out, options.out / "run"

    def in_order(self):
        return {
            "tests": self.tests,
            "speed-train": partial(self.speed, "train"),
            "speed-sample": partial(self.speed, "sample"),
            "labellers": partial(self.stages, "real", "labeller-a", "labeller-b"),
            "generator": partial(self.stages, "generator"),
            "proxy": partial(self.stages, "samples", "labels", "proxy"),
            "methods": self.methods,
            "samplers": lambda: recipes.compare_generators(self.comparisons),
            PIPELINE: self.pipeline,
            "autoattack": self.autoattack,
            "speed-label": partial(self.speed, "label"),
            "speed-fit-classifier": partial(self.speed, "fit-classifier-256"),
            "speed-fit-generator": partial(self.speed, "fit-generator"),
        }

    def tests(self):
        _python("pytest", "--quiet", "--tb=short", "--gpu", "tests/test_gpu.py")

    def speed(self, case):
        _python("benchmarks", *(["import", "--repeats=0"] if self.options.rehearse else [case]))

    def stages(self, *names):
        for name in names:
            result = proxygen.run(pipeline=PIPELINE, out=self.run, only=name, set=self.overrides)
            print(f"```\n{result.stages[name]}\n```")

    def methods(self):
        seconds = 0 if self.options.rehearse else self.options.seconds
        choice = recipes.compare_methods(self.comparisons, seconds)
        (self.out / "method").write_text(choice)
        print(f"\nChosen on validation images: {choice}")

    def pipeline(self):
        """With the chosen method, for as long as the pipeline's own would have trained."""
        choice, seconds = (self.out / "method").read_text(), self.comparisons.seconds_a_step
        planned = read_pipeline(Run(pipeline=PIPELINE, out=self.run), as_started=False)["model"]
        steps = round(planned["steps"] * seconds(recipes.SHIPPED_METHOD) / seconds(choice))
        model = recipes.METHODS[choice] | {"steps": steps}
        overrides = {f"model.{key}": value for key, value in model.items()} | self.overrides
        result = proxygen.run(pipeline=PIPELINE, out=self.run, set=overrides)
        print(f"```\n{overrides}\n\n{result}\n```\n")
        print_header("Stage", "Minutes")
        for name in result.stages:
            receipts = Folder.open(self.run / name).finished_parts()
            recipes.print_row(name, f"{busy_seconds(receipts) / 60:.1f}")

    def autoattack(self):
        """The pipeline tests with `quick`, which is not a figure to publish."""
        result = proxygen.evaluate(
            model=self.run / "model",
            data=self.run / "real",
            count=self.overrides.get("evaluate.count"),
            shard_size=1000,
            out=self.out / "autoattack",
        )
        print(result.headline())

    @property
    def cuda_graphs(self):
        """Only on a machine where their tests have passed."""
        return _record(self.out, "tests", "passed").exists()

    @cached_property
    def overrides(self):
        trainings = ("fit_generator", "fit_classifier", "train")
        overrides = {f"{each}.cuda_graphs": self.cuda_graphs for each in trainings}
        overrides |= {"data": self.options.data, "generator.init": self.options.ddpm}
        overrides |= REHEARSAL if self.options.rehearse else {}
        return overrides | dict(each.split("=", 1) for each in self.options.set)

    @cached_property
    def comparisons(self):
        return recipes.Comparisons(
            self.run,
            self.options.ddpm,
            self.out / "comparisons",
            cuda_graphs=self.cuda_graphs,
            rehearse=self.options.rehearse,
        )


def _python(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def _record(out, piece, state):
    return out / "pieces" / f"{piece}.{state}"


def work_through(commands, out, seconds, heading):
    """Run the commands that have no record yet. Returns whether there was time for all."""
    deadline = time.monotonic() + seconds
    (out / "pieces").mkdir(parents=True, exist_ok=True)
    sections = [heading]
    for piece, command in commands.items():
        passed, failed, running = (_record(out, piece, it) for it in ("passed", "failed", "part"))
        if not (passed.exists() or failed.exists()):
            print(f"== {piece}", file=sys.stderr)
            status = _run_until(deadline, command, running)
            if status is None:
                return False
            running.rename(failed if status else passed)
        title, record = (piece, passed) if passed.exists() else (f"{piece}: failed", failed)
        sections.append(f"## {title}\n\n{record.read_text()}")
        (out / "results.md").write_text("\n".join(sections))
    return True


def _run_until(deadline, command, output):
    """Its exit status, or None if it had to be stopped."""
    with output.open("w") as file, subprocess.Popen(command, stdout=file, process_group=0) as child:
        try:
            return child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            if child.poll() is None:  # after a signal too
                os.killpg(child.pid, signal.SIGTERM)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=9, help="of this call")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--ddpm", default="google/ddpm-cifar10-32")
    parser.add_argument("--set", action="append", default=[], help=f"KEY=VALUE, for {PIPELINE}")
    parser.add_argument("--seconds", type=float, default=30, help="of each compared training")
    parser.add_argument("--rehearse", action="store_true", help="at a size that a CPU can run")
    parser.add_argument("--piece", help=argparse.SUPPRESS)
    options = parser.parse_args()
    pieces = Pieces(options).in_order()
    if options.piece:
        log_to_stderr()
        try:
            pieces[options.piece]()
        except Exception:
            print(f"```\n{traceback.format_exc()}```")
            return 1
        return 0
    if not (torch.cuda.is_available() or options.rehearse):
        parser.error("torch sees no GPU. On a CPU, give --rehearse.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    heading = f"# proxygen {proxygen.__version__} on {device}{', rehearsed' * options.rehearse}\n\n"
    heading += f"Python {platform.python_version()}, torch {torch.__version__}\n"
    again = [sys.executable, "-u", "-m", "benchmarks.gpu", *sys.argv[1:], "--piece"]
    commands = {name: [*again, name] for name in pieces}
    finished = work_through(commands, options.out, 60 * options.minutes, heading)
    failed = sorted(str(each) for each in options.out.glob("pieces/*.failed"))
    print(f"{'Finished' if finished else 'Run it again to go on'}: {options.out / 'results.md'}")
    if failed:
        print(f"To try a failed piece again, delete its file: {', '.join(failed)}")
    return bool(failed) if finished else STOPPED


if __name__ == "__main__":
    sys.exit(main())
