"""A plugin whose callback notes each step of a run in a Slurm job, and brings mishaps on the runs with several ranks.

`MISHAPS=kill:3,preempt:7` names each with the step after which it happens. It does so once, unless it is `always`.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import plugformer


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def listening(process):
    """The addresses of the process's listening TCP sockets, in the kernel's hexadecimal."""
    own = {os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{process}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


class Mishaps(plugformer.Callback):
    doomed = False
    """Whether Slurm is ending the job. The run must not finish in the seconds that Slurm leaves it."""

    def on_start(self, run):
        self.job = os.environ["SLURM_JOB_ID"]
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        jobs = slurm("squeue", "--noheader", "--array", "--states=all", f"--name={os.environ['SLURM_JOB_NAME']}")
        start = {
            "run": str(run.folder),
            "rank": self.rank,
            "ranks": self.ranks,
            "node": os.environ["SLURMD_NODENAME"],
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "local_rank": os.environ.get("LOCAL_RANK"),
            "requeued": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            "submitted": len(jobs.splitlines()),
            "step": run.step,
            "listening": listening(os.getpid()),
        }
        with Path("starts.jsonl").open("a") as starts:
            starts.write(json.dumps(start) + "\n")

    def on_step(self, run, figures):
        if self.doomed:
            time.sleep(600)
        for mishap in filter(None, os.environ.get("MISHAPS", "").split(",")):
            name, step = mishap.split(":")
            if self.ranks > 1 and self.rank == self.ranks - 1 and run.step == int(step) and not Path(name).exists():
                if name != "always":
                    Path(name).touch()
                getattr(self, name)()

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    always = kill

    def fail(self):
        raise RuntimeError("the last rank broke")

    def warn(self):
        """As Slurm does when the job's time is nearly up."""
        self.await_signal(signal.SIGUSR2, "scancel", "--signal=USR2", self.job)

    def preempt(self):
        urgent = ("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        self.await_signal(signal.SIGTERM, *urgent)

    def cancel(self):
        self.await_signal(signal.SIGTERM, "scancel", self.job)

    def interrupt(self):
        """Ctrl-C, in the terminal of the command that submitted the job."""
        self.await_signal(signal.SIGTERM, "sh", "-c", f"kill -INT {int(os.environ['SUBMITTER'])}")

    def await_signal(self, number, *command):
        """Run the command, and return once Slurm's signal has reached the run's own handler."""

        def note(*arguments):
            self.doomed = True
            handler(*arguments)

        handler = signal.signal(number, note)
        clean = {name: value for name, value in os.environ.items() if name in ("PATH", "SLURM_CONF")}
        # The command is among the job's processes, so the signal may reach it too.
        assert subprocess.run(command, env=clean).returncode in (0, -number)
        while not self.doomed:
            time.sleep(0.1)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("callback", "mishaps", Mishaps)
