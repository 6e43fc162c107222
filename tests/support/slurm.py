"""A private Slurm of two nodes, on this machine's loopback interface. All that it reads and writes is in one folder."""

import getpass
import ipaddress
import os
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

NODES = ("127.0.0.1", "127.0.0.2")
"""A job's ranks look up its first node by name. These names need no entry in /etc/hosts."""
CPUS = 3
GPUS = 2
"""Each node's. Only the second has GPUs. They are links to /dev/null, which Slurm hands out as it would real ones."""
SLURMS_VARIABLES = ("SLURM", "SBATCH", "SRUN", "SQUEUE", "SINFO", "SCANCEL", "SCONTROL")

CONFIG = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=6
GresTypes=gpu
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs={cpus}
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs={cpus} Gres=gpu:{gpus}
PartitionName=cpu Nodes={nodes[0]} Default=YES
PartitionName=gpu Nodes={nodes[1]}
PartitionName=both Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up after {seconds} seconds."
        time.sleep(0.2)
    return value


def cancel_all():
    assert Path(os.environ["SLURM_CONF"]).with_name("munge.key").exists(), "This is not the private Slurm."
    slurm("scancel", f"--user={getpass.getuser()}")
    wait_until(lambda: not slurm("squeue", "--noheader"))


@contextmanager
def private_slurm(monkeypatch):
    """Start the daemons, and point Slurm's commands at them and at no other cluster. Yields their process ids."""
    host = socket.gethostname()
    if not ipaddress.ip_address(address := socket.gethostbyname(host)).is_loopback:
        raise RuntimeError(f"Slurm would listen on {address}, since that is {host}. Map it to 127.0.0.1 in /etc/hosts.")
    for name in [name for name in os.environ if name.startswith(SLURMS_VARIABLES)]:
        monkeypatch.delenv(name)
    with TemporaryDirectory(prefix="slurm-") as scratch, ExitStack() as stack:
        folder = Path(scratch)
        _configure(folder, host.partition(".")[0])
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        # --force lets the socket lie in a folder that other users cannot enter.
        munged = ("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        daemons = [stack.enter_context(_daemon(*munged))]
        wait_until((folder / "munge.socket").exists, 20)
        daemons.append(stack.enter_context(_daemon("slurmctld", "-D")))
        daemons += [stack.enter_context(_daemon("slurmd", "-D", "-N", node)) for node in NODES]
        wait_until(lambda: slurm("sinfo", "--noheader", "--partition=both", "--format=%t").split() == ["idle"], 60)
        stack.callback(cancel_all)
        yield daemons


def _configure(folder, host):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    values = {"folder": folder, "host": host, "user": getpass.getuser(), "ports": ports}
    (folder / "slurm.conf").write_text(CONFIG.format(**values, nodes=NODES, cpus=CPUS, gpus=GPUS))
    (folder / "gres.conf").write_text(f"NodeName={NODES[1]} Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    (folder / "plugstack.conf").touch()
    for index in range(GPUS):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))


@contextmanager
def _daemon(name, *arguments):
    """It also ends if the tests' own process is killed."""
    command = ["setpriv", "--pdeathsig", "TERM", f"/usr/sbin/{name}", *arguments]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield process.pid
        finally:
            process.terminate()
