//! GPU memory, through a dma-buf that is made here in the mock driver's format.

use super::isolated;
use super::rig::*;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

/// A page on every processor.
const PAGE: u64 = 64 << 10;
/// An address that the processor cannot touch.
const IOVA: u64 = 0x2000_0000_0000;

/// Two pages, which lie in the file in reverse order.
fn dma_buf() -> File {
    let file = File::from(memfd_create("gpu", MFdFlags::MFD_CLOEXEC).unwrap());
    let label = [u64::from_ne_bytes(*b"cumockDB"), 2, 2 * PAGE, PAGE, PAGE, PAGE];
    file.write_all_at(label.map(u64::to_ne_bytes).as_flattened(), 0).unwrap();
    file.set_len(3 * PAGE).unwrap();
    file
}

fn register(end: &End, fd: i32, offset: u64, len: u64, iova: u64) -> Result<Handle, Errno> {
    made(ibv_reg_dmabuf_mr(end.pd, offset, len as usize, iova, fd, 15))
}

/// Makes the last word of the first page, and what follows it, the buffer of `end`.
fn adopt(end: &mut End, file: &File) {
    end.buffer = (IOVA + PAGE - 8) as usize;
    end.mr = register(end, file.as_raw_fd(), PAGE - 8, PAGE, end.buffer as u64).unwrap();
}

#[test]
fn a_dma_buf_takes_writes_reads_and_atomics_until_its_memory_is_freed() {
    isolated("ib", "", &["stale registration"], || {
        let ((mut a, mut b), file) = (pair(RC), dma_buf());
        adopt(&mut b, &file);
        a.peer = b.address();
        a.bytes()[..16].copy_from_slice([41, 7].map(u64::to_ne_bytes).as_flattened());
        assert_eq!(a.outcome(wr::RDMA_WRITE, 16).0, 0);
        assert_eq!(a.outcome(wr::FETCH_AND_ADD, 8).0, 0);
        let word = |offset| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, offset).map(|()| u64::from_ne_bytes(bytes)).unwrap()
        };
        assert_eq!([word(3 * PAGE - 8), word(PAGE)], [42, 7]);
        assert_eq!(a.outcome(wr::RDMA_READ, 16).0, 0);
        assert_eq!(a.bytes()[..8], 42u64.to_ne_bytes());
        assert_eq!(crate::counts::read("gpu_registrations"), Ok(1));

        file.write_all_at(&[0; 8], 0).unwrap();
        assert_ne!(a.outcome(wr::RDMA_READ, 16).0, 0);
    });
}

#[test]
fn a_dma_buf_is_checked_as_the_kernel_does() {
    isolated("mlx5-ib", "", &["no dma-buf"], || {
        let (end, file) = (End::new(0, RC), dma_buf());
        let fd = file.as_raw_fd();
        assert_eq!(register(&end, -1, 0, PAGE, IOVA), Err(Errno::EBADF));
        assert_eq!(register(&end, fd, 8, PAGE, IOVA), Err(Errno::EINVAL));
        assert_eq!(register(&end, fd, PAGE, PAGE + 1, IOVA), Err(Errno::EINVAL));
        let other = File::open("/dev/zero").unwrap();
        assert_eq!(register(&end, other.as_raw_fd(), 0, PAGE, IOVA), Err(Errno::EINVAL));
        set_faults(c"dmabuf=none");
        assert_eq!(register(&end, fd, 0, PAGE, IOVA), Err(Errno::EOPNOTSUPP));
        // No locked memory is needed.
        set_faults(c"memlock=0");
        register(&end, fd, 0, PAGE, IOVA).unwrap();
    });
}

#[test]
fn mlx5_would_copy_a_short_message_into_gpu_memory_with_the_processor() {
    for (profile, complaints) in [("mlx5-ib", &["scatter"][..]), ("ib", &[])] {
        isolated(profile, "", complaints, || {
            let (a, mut b) = pair(RC);
            adopt(&mut b, &dma_buf());
            for length in [33, 32] {
                b.receive(0, 0, 100);
                assert_eq!(a.outcome(wr::SEND, length).0, 0);
            }
        });
    }
}

#[test]
fn sysfs_has_a_gpu_behind_each_switch() {
    isolated("efa-p5", "peermem=loaded", &[], || {
        let root = super::profiles::paths()[0].ancestors().nth(3).unwrap().to_owned();
        let switch = |path: std::path::PathBuf| path.join("../..").canonicalize().unwrap();
        for (index, adapter) in super::profiles::paths().iter().enumerate() {
            let gpu = root.join(format!("bus/pci/devices/0000:e{}:00.0", index / 4));
            assert_eq!(switch(gpu), switch(adapter.join("device")));
        }
        assert!(root.join("module/nvidia_peermem/version").exists());
    });
}
