#!/usr/bin/env bash
# Starts a one-node Slurm cluster, runs a sharded sweep through it, cancels one job, and resumes it.
# The records must then equal an unsplit run's.
# Usage: scripts/slurm_check.sh [OVERRIDE...], as root on a Debian machine that runs no Slurm of its own.
# It installs Debian's packages, and needs chunkreuse with its `launchers` extra.
set -euo pipefail
if ! command -v slurmdbd >/dev/null || ! command -v mariadbd >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        slurmctld slurmd slurm-client slurmdbd munge mariadb-server >/dev/null
fi

work=$(mktemp -d)
cd "$work"
export SLURM_CONF=$work/slurm.conf
node=$(hostname -s) password=$(mcookie) daemons=()
stop() {
    scancel --me 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    echo "Logs and records are in $work"
}
trap stop EXIT
start() { "$@" >"$1.log" 2>&1 & daemons+=($!); }
await() { timeout 600 bash -c "until $1; do sleep 0.5; done" >/dev/null 2>&1 || { echo "never true: $1"; exit 1; }; }

cat >slurm.conf <<CONF
ClusterName=check
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=1
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$work/munge.socket
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=16384
PartitionName=check Nodes=$node Default=YES
CONF
# submitit learns that a job was cancelled from `sacct`. Without accounting it waits for ever.
install -m600 /dev/stdin slurmdbd.conf <<CONF
AuthInfo=socket=$work/munge.socket
DbdHost=$node
DbdAddr=127.0.0.1
SlurmUser=root
PidFile=$work/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=6816
StorageUser=slurm
StoragePass=$password
CONF
mkdir state spool

mungekey --create --keyfile munge.key
start munged --foreground --force --key-file munge.key --socket munge.socket --pid-file munge.pid --seed-file seed
mariadb-install-db --no-defaults --user=root --datadir="$work/db" --skip-test-db >db.log
start mariadbd --no-defaults --user=root --datadir="$work/db" --socket="$work/db.socket" \
    --bind-address=127.0.0.1 --port=6816
await "mariadb --no-defaults --socket=db.socket -e \"grant all on slurm_acct_db.* to slurm@localhost identified by '$password'\""
start slurmdbd -D
await "sacctmgr show cluster"
start slurmctld -D
start slurmd -D
await "sinfo -h -o %t | grep -x idle"
sinfo --version

job=(method=cacheblend task.limit=8 timing.repeats=0 batch_size=1 wandb.mode=disabled store.device_gib=1 "$@")
sweep() {
    OMP_NUM_THREADS=1 chunkreuse -m hydra/launcher=slurm hydra.launcher.{gpus_per_node=null,cpus_per_task=1,mem_gb=4} \
        "${job[@]}" shard.count=2 'shard.index=range(2)' output_dir=sharded
}

sweep >first.log 2>&1 &
launch=$!
await "test -s sharded/*_shard-1-of-2/records.jsonl"
scancel "$(squeue -h -r -o %i | grep '_1$')"
if wait $launch; then
    echo "the sweep did not report the cancelled job"
    exit 1
fi
grep 'shard 1 of 2: unfinished' first.log
await '[ -z "$(squeue -h)" ]'
cat sharded/*_shard-1-of-2/records.jsonl >kept.jsonl
echo "Cancelled after $(wc -l <kept.jsonl) of its 4 examples"

sweep
cmp -n "$(stat -c %s kept.jsonl)" kept.jsonl sharded/*_shard-1-of-2/records.jsonl
sacct -X -o jobid,state
chunkreuse "${job[@]}" output_dir=whole >/dev/null
python - <<'PYTHON'
import math

from chunkreuse.experiment import load_jobs

(sharded,), (whole,) = load_jobs(["sharded"]), load_jobs(["whole"])
assert sharded.finished and len(sharded.folders) == 2
for ours, theirs in zip(sharded.records, whole.records, strict=True):
    assert all(ours[name] == theirs[name] for name in ("example_id", "score", "recomputed"))
    assert math.isclose(ours["kl"], theirs["kl"], abs_tol=1e-4)
print(f"The {len(whole.records)} records equal an unsplit run's")
PYTHON
