#!/bin/bash
# A real two-node Slurm for tests, on two test hosts of hosts.sh. Needs root, and Debian's slurmctld, slurmd,
# slurm-client, munge, libpmix-dev and iproute2.
#
#   scripts/cluster/slurm.sh up               start it
#   scripts/cluster/slurm.sh run COMMAND...   run sbatch, srun, squeue and the like against it
#   scripts/cluster/slurm.sh down             terminate its daemons and jobs, and remove its files
#
# Its hosts and its directory under /run are named after $MPISGD_TEST_PREFIX, as in hosts.sh.
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
export MPISGD_TEST_PREFIX=${MPISGD_TEST_PREFIX:-mpisgd}-slurm
nodes=("$MPISGD_TEST_PREFIX"-h{1,2})
state=/run/$MPISGD_TEST_PREFIX
export SLURM_CONF=$state/slurm.conf

run_on_node() { "$scripts/ssh.sh" "$1" "$(printf '%q ' "${@:2}")"; }

write_config() {
    cat >"$SLURM_CONF" <<END
ClusterName=mpisgd
SlurmctldHost=${nodes[0]}
SlurmUser=root
StateSaveLocation=$state/controller
SlurmctldLogFile=$state/controller.log
SlurmctldPidFile=$state/controller.pid
SlurmdSpoolDir=$state/%n
SlurmdLogFile=$state/%n.log
SlurmdPidFile=$state/%n.pid
TmpFS=/dev/shm
MailProg=/bin/true

# Long timeouts, for a busy machine.
KillWait=120
MessageTimeout=30

# A requeued job waits until its credential has expired.
AuthInfo=socket=$state/munge.socket,cred_expire=10
SchedulerParameters=sched_interval=1,batch_sched_delay=0

# No control groups, and more CPUs than the machine may have.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=$MPISGD_TEST_PREFIX-h[1-2] CPUs=8 RealMemory=16000
PartitionName=test Nodes=ALL Default=YES
END
    echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf" # slurmd cannot detect one inside the namespace
}

stop_slurm() {
    "$scripts/hosts.sh" down
    rm -rf "$state"
}

start_slurm() {
    local node
    "$scripts/hosts.sh" up 2 >/dev/null
    trap stop_slurm EXIT
    mkdir -p -m 755 "$state" "$state/controller" "${nodes[@]/#/$state/}"
    write_config
    mungekey --create --keyfile="$state/munge.key"
    run_on_node "${nodes[0]}" munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
        --pid-file="$state/munge.pid" --log-file="$state/munge.log" --seed-file="$state/munge.seed"
    run_on_node "${nodes[0]}" slurmctld
    for node in "${nodes[@]}"; do
        run_on_node "$node" slurmd
    done
    until [[ $(run_on_node "${nodes[0]}" sinfo --noheader --format='%D %T') == "2 idle" ]]; do
        if ((SECONDS > 90)); then
            tail -n 20 "$state"/*.log >&2
            exit 1
        fi
        sleep 0.2
    done
    trap - EXIT
}

case ${1:-} in
up) start_slurm ;;
down) stop_slurm ;;
run) run_on_node "${nodes[0]}" "${@:2}" ;;
*)
    echo "usage: $0 up | run COMMAND... | down" >&2
    exit 2
    ;;
esac
