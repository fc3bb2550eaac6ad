#!/bin/bash
# Usage: cluster.sh COMMAND...
# Runs the command on a Slurm cluster of one node, which lives in namespaces of its own and has only loopback.
set -eu
if [ "${1-}" != --inside ]; then
    exec timeout -s KILL 120 unshare --mount --net --uts --pid --fork --mount-proc --kill-child "$0" --inside "$@" </dev/null
fi
shift

ip link set lo up
# Slurm resolves no name on a host whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname node1
for dir in /run /dev/shm /sys/fs/cgroup; do mount -t tmpfs none $dir; done
mkdir /run/slurm /run/tmp
echo 127.0.0.1 localhost node1 >/run/hosts
mount --bind /run/hosts /etc/hosts

export SLURM_CONF=/run/slurm/slurm.conf TMPDIR=/run/tmp
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=node1
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
TmpFS=/run/tmp
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PropagateResourceLimitsExcept=MEMLOCK
NodeName=node1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
/usr/sbin/slurmctld
/usr/sbin/slurmd
until [ "$(sinfo -ho %T)" = idle ]; do
    ((SECONDS < 60)) || { tail /run/slurm/*.log && exit 1; }
    sleep 0.2
done
"$@"
