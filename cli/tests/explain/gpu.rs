//! `rucx info` and `rucx doctor` on the mock GPU driver.

use crate::shell::{CASE, Case};

pub const CASES: &[Case] = &[
    Case {
        name: "a_host_without_a_driver_hears_nothing_of_gpus",
        script: "need test ! -e /dev/nvidiactl; need sh -c '! ldconfig -p | grep libcuda.so.1'
            UCX_TLS=posix doctor; rucx info -d -e | grep -i -e gpu -e cuda || true
            rucx info -d -t cuda_ipc",
        says: &["!GPU 0", "!^note*GPU", "!staged", "^# Cannot use cuda: cannot load libcuda.so.1*; "],
        ..CASE
    },
    Case {
        name: "info_lists_each_gpu_with_its_nearest_adapters",
        script: "mock efa-p5; gpus; CUMOCK_DEVICES=8 rucx info -d -t cuda_copy
            mock mlx5-ib; gpus; rucx info -d -t cuda_ipc --json | tr -d ' \\n' | grep -o '\"gpus\":.*'
            CUDA_VISIBLE_DEVICES= rucx info -d | grep 'use cuda'",
        says: &[
            "Transport: cuda_copy",
            "!Transport: cuda_ipc",
            "^# 7 *0000:e7:00.0 * GiB * rdmap*:1, rdmap*:1, rdmap*:1, rdmap*:1 (same *)$",
            r#""distance":"samePCIeswitch"*"nearest_adapters":["mlx5_1:1"],"number":1"#,
            "^# Cannot use cuda: ",
        ],
        ..CASE
    },
    Case {
        name: "info_shows_the_way_of_each_size",
        script: "mock ib; gpus; way() { echo $* $(rucx info -e \"$@\" | grep 'cuda .*inf:'); }
            way -P intra; way -P inter; UCX_TLS=tcp way -P intra -D net; UCX_TLS=^cuda way -P self
            rucx info -e -P inter; rucx info -e -P inter --json | tr -d ' \\n'",
        says: &[
            "^-P intra # cuda *..inf: *(cuda_ipc)$",
            "^-P inter # cuda *..inf: *straight from the adapter$",
            "^-P intra -D net # cuda *..inf: rendezvous, staged",
            "^-P self$",
            "cuda 0..8K: eager, staged",
            r#""gpu_protocols":[{"from":0,"protocol":"eager,staged"#,
        ],
        ..CASE
    },
    Case {
        name: "the_doctor_tries_each_way",
        script: "export UCX_TLS=^cma; for profile in mlx5-ib efa; do (mock $profile; gpus; doctor); done",
        says: &[
            "!^warning",
            "^ok*GPU 1 (*, 0000:e1:00.0): copied 1 MiB each way; nearest to it: mlx5_1:1 (same PCIe switch)",
            "^ok*rc_verbs/mlx5_1:1 registered memory of GPU 1, and moved 1 MiB",
            "^ok*srd/rdmap*:1 registered memory of GPU 0, and moved 1 MiB",
            "^ok*cuda_ipc: copied 1 MiB from GPU 1 of a second process to GPU 0",
            "^ok*a job moves GPU memory to and from a second process",
        ],
        ..CASE
    },
    Case {
        name: "the_doctor_says_what_will_be_staged_and_why",
        script: "mock ib dmabuf=none; gpus peer=none; UCX_TLS=rc,posix,cuda doctor",
        says: &[
            "^warning*rc_verbs/mock0:1 will stage the memory of GPU 0: ",
            "fix: *peermem",
            "^warning*cuda_ipc cannot copy from GPU 1 of a second process to GPU 0, so messages will be staged: ",
            "^ok*a job moves GPU memory",
            " warnings, 0 failures",
        ],
        ..CASE
    },
    Case {
        name: "the_doctor_names_settings_and_gpus_that_are_in_the_way",
        script: "gpus; UCX_TLS=posix doctor; UCX_TLS=^cuda,ib,cma doctor --json
            CUDA_VISIBLE_DEVICES= UCX_TLS=posix doctor
            gpus cuMemAlloc=OUT_OF_MEMORY; UCX_TLS=posix doctor",
        says: &[
            "^note*UCX_TLS leaves out cuda_ipc",
            r#""cause": "UCX_TLS forbids GPU buffers""#,
            "^note*no GPU can be used: ",
            "^warning*GPU 0 (*): *OUT_OF_MEMORY",
        ],
        ..CASE
    },
];
