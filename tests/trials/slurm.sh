#!/usr/bin/env bash
# Run the digits pipeline through a private Slurm, requeue a sampling job midway, and compare the
# shards and weights with those of a local run. Needs root, and Debian's slurmctld, slurmd and
# slurm-client.
#
#   proxygen run digits --out LOCAL && unshare --net tests/trials/slurm.sh LOCAL
set -euo pipefail
local_run=$(realpath "$1")
work=$(mktemp -d)
out="$work/it's run %j"

# Slurm resolves no address until there is one outside 127.0.0.0/8.
ip link set lo up
ip address add 10.0.0.1/32 dev lo
mkdir "$work/state" "$work/spool"
echo CgroupPlugin=cgroup/v1 > "$work/cgroup.conf"
export SLURM_CONF=$work/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=trial
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmdParameters=config_overrides
JobCompType=jobcomp/filetxt
JobCompLoc=$work/completed
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=16384
PartitionName=main Nodes=ALL Default=YES
END
slurmctld -D &> "$work/slurmctld.log" &
slurmd -D &> "$work/slurmd.log" &
trap 'kill $(jobs -p)' EXIT
until sinfo --noheader --format=%t 2> /dev/null | grep -q idle; do sleep 1; done

proxygen submit digits --out "$out" --to slurm --device cpu \
    --set resources.cpus="$(nproc)" --set samples.resources.workers=2

# The first task is requeued as on pre-emption, and the second is warned of its time limit.
sampling() { squeue --noheader --name=proxygen-samples --states=running --format=%i; }
until [ -e "$out/samples/receipts/000004.json" ]; do sleep 0.2; done
scontrol requeue "$(sampling)"
until [ -e "$out/samples/receipts/000005.json" ]; do sleep 0.2; done
scancel --batch --signal=USR1 "$(sampling)"
while [ -n "$(squeue --noheader)" ]; do
    # A requeued job would wait two minutes.
    for job in $(squeue --noheader --format="%i %r" | awk '$2 == "BeginTime" { print $1 }'); do
        scontrol update JobId="$job" StartTime=now
    done
    sleep 1
done

grep -o 'Name=[^ ]* JobState=[A-Z]*' "$work/completed"
grep -c Stopped "$out"/jobs.d/samples-*.log
tail -n 3 "$out/jobs.d/run.end.log"
hashes() { (cd "$1" && sha256sum ./*/*.tar ./*/*.parquet ./*/model.safetensors); }
diff <(hashes "$local_run") <(hashes "$out")
echo "All $(hashes "$out" | wc -l) shards, tables and models equal the local run's."
