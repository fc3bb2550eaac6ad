//! The findings on one host.

use crate::shell::{CASE, Case};

const CLEAN: &str = "^0 warnings, 0 failures";

pub const CASES: &[Case] = &[
    Case {
        name: "a_healthy_host_gives_no_warning",
        // Where Yama forbids it, the host is not a healthy one.
        script: "need test \"$(cat /proc/sys/kernel/yama/ptrace_scope 2>/dev/null || echo 0)\" = 0
            UCX_TLS=^ib doctor",
        says: &[
            CLEAN,
            "^ok*self/memory: sent",
            "^ok*posix/memory: sent",
            "^ok*cma/memory: read 1 MiB",
            "^ok*tcp/lo: sent",
            "^ok*a job reaches a second process over posix/memory",
        ],
        ..CASE
    },
    Case {
        name: "healthy_fabrics_give_no_warning",
        script: "export UCX_TLS=^cma
            for profile in ib roce rc-only efa; do (mock $profile; doctor); done",
        says: &[
            "!^warning",
            "^ok*rc_verbs/mock1:1: sent and read",
            "^ok*ud_verbs/mock0:1: sent",
            "^ok*srd/rdmap0:1: sent and read",
        ],
        ..CASE
    },
    Case {
        name: "no_verbs_library_is_a_note_until_rdma_is_asked_for",
        script: ": > libibverbs.so.1; export LD_LIBRARY_PATH=$PWD
            need test ! -d /sys/class/infiniband
            UCX_TLS=^cma doctor; UCX_TLS=rc,tcp doctor",
        status: 1,
        says: &[
            CLEAN,
            "^note*cannot load*libibverbs",
            "^failure*asks for rc",
            "fix: *install rdma-core",
        ],
        ..CASE
    },
    Case {
        name: "a_device_without_its_file",
        isolated: true,
        script:
            "mock ib; need mount -t tmpfs none /sys/class; need test ! -e /dev/infiniband/uverbs77
            mkdir -p /sys/class/infiniband/mlx5_9 /sys/class/infiniband_verbs/uverbs77
            echo mlx5_9 > /sys/class/infiniband_verbs/uverbs77/ibdev
            doctor",
        says: &["^warning  mlx5_9 has no device file /dev/infiniband/uverbs77", "fix: *--device"],
        ..CASE
    },
    Case {
        name: "a_device_that_cannot_be_opened",
        script: "mock roce open=denied,device=1; doctor",
        says: &["^warning  cannot open /dev/infiniband/*mock1", "^ok*rc_verbs/mock0:1"],
        ..CASE
    },
    Case {
        name: "a_port_that_is_down",
        script: "mock ib port=down,device=0; UCX_TLS=^cma doctor; UCX_NET_DEVICES=mock0,lo doctor",
        status: 1,
        says: &[
            "^warning  port mock0:1 is DOWN",
            "fix: *cable*ibstat",
            "^1 warning, 0 failures",
            "^failure  UCX_NET_DEVICES asks for mock0*DOWN",
        ],
        ..CASE
    },
    Case {
        name: "a_port_without_a_subnet_manager",
        script: "mock ib port=init; doctor",
        says: &["^warning  port mock0:1 is in state INIT*subnet manager", "fix: *opensm"],
        ..CASE
    },
    Case {
        name: "the_library_gives_the_same_diagnosis",
        script: "mock ib port=init; export UCX_TLS=rc
            doctor || echo doctor $?
            rucx perftest --local -t tag_lat",
        status: 1,
        says: &[
            "^failure  UCX_TLS asks for rc*port mock0:1 is in state INIT*subnet manager",
            "^doctor 1$",
            "rc_verbs/mock0:1: port mock0:1 is in state INIT*subnet manager*opensm",
        ],
        ..CASE
    },
    Case {
        name: "no_usable_gid",
        script: "(mock roce gids=none; doctor); mock roce; UCX_IB_GID_INDEX=9 doctor",
        says: &[
            "^warning  mock0:1: the port has no usable GID",
            "fix: *IP address",
            "^warning  mock1:1: UCX_IB_GID_INDEX=9 names no GID",
        ],
        ..CASE
    },
    Case {
        name: "low_memlock",
        script: "export UCX_TLS=^cma; (mock ib memlock=16k; doctor); mock ib memlock=32m; doctor",
        says: &[
            "^warning  cannot register * bytes with mock0",
            "^warning  large messages will be copied: cannot",
            "fix: *ulimit -l unlimited",
        ],
        ..CASE
    },
    Case {
        name: "an_efa_without_events_or_rdma",
        script: "mock efa-gen1; doctor",
        says: &[
            "^warning  the EFA rdmap0:1 has no completion events",
            "^warning  the EFA rdmap0:1 has no RDMA read",
            "fix: update the efa driver",
            "^ok*srd/rdmap0:1: sent 1 MiB",
        ],
        ..CASE
    },
    Case {
        name: "cma_refused",
        script: "cc -o refuse $TESTS/refuse-cma.c; need ./refuse true
            UCX_TLS=sm ./refuse rucx doctor --timeout 30",
        says: &["^warning  cma/memory: *kernel forbids", "fix: *ptrace_scope", "^ok*a job reaches"],
        ..CASE
    },
    Case {
        name: "too_few_descriptors_for_the_job",
        script: "ulimit -Sn 256; export UCX_TLS=posix
            doctor --ranks 100; doctor; doctor --ranks 900",
        status: 1,
        says: &[
            "^ok*limit of 256",
            "^warning*limit of 256 allows about 192 peers$",
            "^failure*limit of 256*900 ranks",
            "fix: *ulimit -n 1024",
        ],
        ..CASE
    },
    Case {
        name: "no_auxiliary_transport",
        script: "mock rc-only; UCX_TLS=rc_verbs,sm doctor; UCX_TLS=rc_verbs doctor",
        status: 1,
        says: &[
            "^warning  rc_verbs needs an auxiliary transport to connect to other hosts",
            "^failure  rc_verbs needs an auxiliary transport to connect to any peer",
            "fix: *UCX_TLS=rc_verbs,tcp:aux",
        ],
        ..CASE
    },
    Case {
        name: "misspelt_settings",
        script: "UCX_TSL=tcp UCX_TLS=tpc,posix,cuda_copy UCX_MEMTYPE_CACHE=n doctor
            UCX_RNDV_SCHEME=get_zcpy doctor",
        status: 2,
        says: &[
            "^warning  UCX_TSL is not a setting",
            "fix: did you mean UCX_TLS?",
            "fix: did you mean tcp?",
            "^note*no effect in rucx: UCX_MEMTYPE_CACHE",
            "^2 warnings, 0 failures",
            "^failure  UCX_RNDV_SCHEME=get_zcpy is not valid",
            "!rucx WARN",
        ],
        ..CASE
    },
    Case {
        name: "an_mpi_that_loads_another_ucx",
        script: "echo 'void ucp_init_version(void) {}' | cc -shared -fPIC -o libucp.so.0 -x c -
            echo 'void MPI_Init(void) {}' | cc -shared -fPIC -o libmpi.so.12 -x c - -x none \
                -Wl,--no-as-needed,-rpath,$PWD -L. -l:libucp.so.0
            echo 'int main(void) { return 0; }' | cc -o app -x c - -x none \
                -Wl,--no-as-needed,-rpath,$PWD -L. -l:libmpi.so.12
            export UCX_TLS=posix; doctor --program ./app; doctor --program ./absent",
        status: 2,
        says: &[
            "^warning  ./app would load UCX and not rucx: */libucp.so.0",
            "fix: *rucx run ./app",
        ],
        ..CASE
    },
    Case {
        name: "a_fabric_that_drops_everything",
        script: "mock roce blackhole=rc,device=0; UCX_TLS=rc_verbs,posix UCX_NET_DEVICES=mock0 hasty",
        status: 1,
        says: &[
            "^warning  rc_verbs/mock0:1: nothing arrives between (GID",
            "^failure  UCX_TLS asks for rc_verbs",
        ],
        ..CASE
    },
    Case {
        name: "json_has_every_finding",
        script: "mock ib port=init; UCX_TLS=rc doctor --json > out || echo $?; tr -d ' \n' < out",
        says: &[
            "^1$",
            "^{*\"findings\":[*\"check\":\"device\",\"level\":\"failure\",\"remedy\":\"startasubnet*}$",
        ],
        ..CASE
    },
];
