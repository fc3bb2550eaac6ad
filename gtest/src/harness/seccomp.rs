//! Restrictions that a case puts on its own process.
#![allow(unsafe_code)]

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

use super::skip;

fn step(code: u32, jt: u8, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt, jf, k }
}

/// From now on, cross-process copies by any thread fail with `EPERM`, as in many containers.
pub fn forbid_cma() {
    install(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 2, 0, libc::SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, 0, libc::SYS_process_vm_writev as u32),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ]);
}

/// From now on, asking for the length of a socket's send queue fails as it does on gVisor.
pub fn hide_send_queues() {
    let request = std::mem::offset_of!(libc::seccomp_data, args) + size_of::<u64>();
    install(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, 2, libc::SYS_ioctl as u32),
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, request as u32),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, 0, libc::TIOCOUTQ as u32),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32),
    ]);
}

/// From now on, no netlink socket hears of changes, as on gVisor. Asking still works, since
/// that takes a socket that blocks.
pub fn forbid_netlink_groups() {
    let domain = std::mem::offset_of!(libc::seccomp_data, args) as u32;
    install(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, 4, libc::SYS_socket as u32),
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, domain),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, 2, libc::AF_NETLINK as u32),
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, domain + size_of::<u64>() as u32),
        step(BPF_JMP | libc::BPF_JSET | BPF_K, 1, 0, libc::SOCK_NONBLOCK as u32),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ]);
}

fn install(steps: &mut [libc::sock_filter]) {
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads the program.
    if unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) } != 0 {
        skip(format!("cannot install a seccomp filter: {}", nix::Error::last()));
    }
}
