"""Train for long, then kill jobs at random moments: `python benchmarks/soak.py`.

It fails if memory or file descriptors grow, if a process outlives its job, or if a resumed run does
not end with the very weights of an undisturbed one.
"""

import argparse
import collections
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUN_STEPS, WARM_STEPS = 100, 1000
MOST_GROWTH = 0.02
VICTIMS = "a rank", "a rank", "a loader's worker", "the launcher"


def start(folder, steps):
    command = [Path(sys.executable).with_name("meshwright"), "run", "-n2", "--max-restarts=1"]
    script = Path(__file__).with_name("soak_job.py"), folder / "saved", str(steps)
    with open(folder / "errors", "a") as errors:
        return psutil.Popen([*command, *script], stdout=subprocess.PIPE, stderr=errors)


def finish(job, folder):
    """All that the job still says."""
    news = [json.loads(line) for line in job.stdout]
    if job.wait():
        sys.exit(f"A job failed:\n{(folder / 'errors').read_text()}")
    return news


def run_for_long(folder, steps):
    news = finish(start(folder, steps), folder)
    usage = {each["after"]: each["usage"] for each in news if "usage" in each}
    for step, (memory, files, threads) in usage.items():
        print(f"step {step}: {memory / 2**20:.1f} MiB, {files} descriptors, {threads} threads")
    warm = [figures for step, figures in usage.items() if step >= WARM_STEPS]
    # Batches in flight hold a few descriptors, so the least of each half is compared.
    halves = warm[: len(warm) // 2], warm[len(warm) // 2 :]
    early, late = ([min(column) for column in zip(*half, strict=True)] for half in halves)
    if warm[-1][0] > warm[0][0] * (1 + MOST_GROWTH) or late[1] > early[1] or late[2] > early[2]:
        sys.exit("The job grows.")


def find(job, victim):
    if victim == "the launcher":
        return [job]
    found = [job]
    with contextlib.suppress(psutil.Error):
        for _ in range(1 if victim == "a rank" else 2):
            found = [c for p in found for c in p.children() if "soak_job" in str(c.cmdline())]
        return found
    return []


def kill(job, victim, chance):
    """Returns when, and the job's processes at that moment; or None, if the job was over."""
    step = 0 if victim == "a rank" and chance.random() < 0.2 else chance.randrange(1, RUN_STEPS - 9)
    while step and json.loads(job.stdout.readline()).get("step") != step:
        pass
    time.sleep(chance.uniform(0, 0.02 if step else 5))
    while job.poll() is None:
        with contextlib.suppress(psutil.Error, IndexError):
            family = job.children(recursive=True)
            chance.choice(find(job, victim)).kill()
            return f"after step {step}" if step else "at the start", family
        time.sleep(0.005)
    return None


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def run_with_kill(folder, chance, weights):
    """Returns who was killed, or None if the kill came too late to stop the job."""
    job, victim = start(folder, RUN_STEPS), chance.choice(VICTIMS)
    killed, since = kill(job, victim, chance), time.monotonic()
    moment, family = killed or ("", [])
    while not all(map(has_ended, family)):
        if time.monotonic() - since > 60:
            sys.exit(f"Left behind: {[each for each in family if not has_ended(each)]}")
        time.sleep(0.05)
    cleared = time.monotonic() - since
    if victim == "the launcher":
        job.communicate()
        job = start(folder, RUN_STEPS)
    news = finish(job, folder)
    if news[-1]["weights"] != weights:
        sys.exit(f"After a kill of {victim} {moment}, the weights differ.")
    if not killed or not any(
        word in (folder / "errors").read_text() for word in ("restart", "killed")
    ):
        return None
    resumed = [each["resumed"] for each in news if "resumed" in each][-1]
    print(f"killed {victim} {moment}; all gone in {cleared:.1f} s; resumed after step {resumed}")
    return victim


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="of the long run; 0 leaves it out")
    parser.add_argument("--runs", type=int, default=50, help="with a kill")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if 0 < options.steps < 2 * WARM_STEPS:
        parser.error(f"--steps must be 0, or at least {2 * WARM_STEPS}")
    with tempfile.TemporaryDirectory() as root:

        def new_folder():
            return Path(tempfile.mkdtemp(dir=root))

        if options.steps:
            run_for_long(new_folder(), options.steps)
        if options.runs:
            weights = finish(start(folder := new_folder(), RUN_STEPS), folder)[-1]["weights"]
            chance, victims = random.Random(options.seed), collections.Counter()
            while victims.total() < options.runs:
                victims.update(filter(None, [run_with_kill(new_folder(), chance, weights)]))
            print(f"All {options.runs} runs ended with the undisturbed weights: {dict(victims)}")


if __name__ == "__main__":
    main()
