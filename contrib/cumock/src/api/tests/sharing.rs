use super::rig::*;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

/// The other process.
pub struct Peer(UnixStream, Pid);

pub fn fork(body: impl FnOnce(&mut Peer)) -> Peer {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the only other thread is the test runner's, which is waiting.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Peer(ours, child),
        ForkResult::Child => {
            drop(ours);
            let body = || body(&mut Peer(theirs, Pid::parent()));
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
            // SAFETY: nothing is left to do.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

impl Peer {
    pub fn join(self) {
        drop(self.0);
        assert_eq!(waitpid(self.1, None), Ok(WaitStatus::Exited(self.1, 0)));
    }

    fn send(&mut self, bytes: [u8; 64]) {
        self.0.write_all(&bytes).unwrap();
    }

    fn receive(&mut self) -> [u8; 64] {
        let mut bytes = [0; 64];
        self.0.read_exact(&mut bytes).map(|()| bytes).unwrap()
    }

    /// Waits until the other end has come as far.
    fn meet(&mut self) {
        self.send([0; 64]);
        self.receive();
    }

    fn send_handle(&mut self, addr: usize) {
        self.send(got(|out| cuIpcGetMemHandle(out, addr)).reserved);
    }

    fn send_descriptor(&mut self, fd: i32) {
        let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&[fd])]);
        sendmsg::<()>(self.0.as_raw_fd(), &data, &rights, MsgFlags::empty(), None).unwrap();
        nix::unistd::close(fd).unwrap();
    }

    fn receive_descriptor(&mut self) -> usize {
        let (mut byte, mut room) = ([0], nix::cmsg_space!(i32));
        let mut data = [IoSliceMut::new(&mut byte)];
        let message =
            recvmsg::<()>(self.0.as_raw_fd(), &mut data, Some(&mut room), MsgFlags::empty());
        match message.unwrap().cmsgs().unwrap().next() {
            Some(ControlMessageOwned::ScmRights(fds)) => fds[0] as usize,
            other => panic!("{other:?}"),
        }
    }
}

fn open(reserved: [u8; 64]) -> Result<usize> {
    tried(|out| cuIpcOpenMemHandle_v2(out, CUipcMemHandle { reserved }, 1))
}

#[test]
fn a_handle_is_counted_goes_stale_and_outlives_its_exporter() {
    isolated(&[], &["made by this process", "no open handle"], || {
        let mut exporter = fork(|importer| {
            start(0);
            let addr = filled(4 * MIB, 1);
            assert_eq!(
                open(got(|out| cuIpcGetMemHandle(out, addr)).reserved),
                Err(INVALID_CONTEXT)
            );
            importer.send_handle(addr + 100);
            importer.meet();
            assert_eq!(read(addr, 2), [2, 1]);
            ok(cuMemFree_v2(addr));
            assert_eq!(count(c"lingering_bytes"), 4 * MIB as u64);
            assert_eq!(filled(4 * MIB, 3), addr);
            importer.send_handle(addr);
            importer.meet();
            assert_eq!(count(c"lingering_bytes"), 0);
        });
        start(0);
        let old = exporter.receive();
        let addr = open(old).unwrap();
        assert_eq!((open(old), count(c"ipc_mappings")), (Ok(addr), 1));
        ok(cuMemsetD8_v2(addr, 2, 1));
        exporter.meet();

        let new = exporter.receive();
        assert_eq!(read(addr, 2), [2, 1]);
        assert_eq!(open(new), Err(ALREADY_MAPPED));
        assert_eq!([addr; 3].map(|it| cuIpcCloseMemHandle(it)), [0, 0, INVALID_VALUE]);
        assert_eq!(open(old), Err(INVALID_HANDLE));
        assert_eq!(open(new.map(|byte| byte ^ 1)), Err(INVALID_VALUE));
        let addr = open(new).unwrap();
        exporter.meet();
        exporter.join();

        assert_eq!((read(addr + 4 * MIB - 1, 1), count(c"bytes_ipc")), (vec![3], 3));
        ok(cuIpcCloseMemHandle(addr));
        assert_eq!(open(new), Err(INVALID_HANDLE));
    });
}

#[test]
fn a_handle_needs_its_host_a_path_and_one_context_for_each_device() {
    isolated(&[], &[], || {
        let mut exporter = fork(|importer| {
            start(1);
            [filled(8, 1), filled(8, 2)].into_iter().for_each(|addr| importer.send_handle(addr));
            importer.meet();
        });
        start(0);
        let (first, second) = (exporter.receive(), exporter.receive());
        for (faults, code) in [(c"host=1", INVALID_HANDLE), (c"peer=none", PEER_ACCESS_UNSUPPORTED)]
        {
            set_faults(faults);
            assert_eq!(open(second), Err(code));
        }
        set_faults(c"");
        assert_eq!(read(open(second).unwrap(), 8), [2; 8]);
        got(|out| cuCtxCreate_v2(out, 0, 0));
        assert_eq!(open(first), Err(INVALID_CONTEXT));
        got(|out| cuCtxCreate_v2(out, 0, 1));
        assert_eq!(read(open(first).unwrap(), 8), [1; 8]);
        exporter.meet();
        exporter.join();
    });
}

#[test]
fn a_pool_is_shared_by_descriptor_and_then_by_pointer() {
    isolated(&[], &["no such access", "cannot allocate"], || {
        let mut exporter = fork(|importer| {
            start(0);
            let export =
                |pool| tried(|out| cuMemPoolExportToShareableHandle(out, pool, DESCRIPTOR, 0));
            assert_eq!(export(got(|out| cuDeviceGetDefaultMemPool(out, 0))), Err(INVALID_VALUE));
            let wanted = CUmemPoolProps {
                allocType: CU_MEM_ALLOCATION_TYPE_PINNED,
                handleTypes: DESCRIPTOR,
                location: access(0).location,
                win32SecurityAttributes: 0,
                maxSize: 0,
                usage: 0,
                reserved: [0; 54],
            };
            let pool = got(|out| cuMemPoolCreate(out, In(&wanted)));
            let addr = got(|out| cuMemAllocFromPoolAsync(out, 100, pool, 0));
            ok(cuMemsetD8_v2(addr, 5, 100));
            assert!(tried::<CUipcMemHandle, _>(|out| cuIpcGetMemHandle(out, addr)).is_err());
            importer.send_descriptor(export(pool).unwrap());
            importer.send(got(|out| cuMemPoolExportPointer(out, addr)).reserved);
        });
        start(0);
        let (fd, reserved) = (exporter.receive_descriptor(), exporter.receive());
        exporter.join();
        let pool = got(|out| cuMemPoolImportFromShareableHandle(out, fd, DESCRIPTOR, 0));
        let addr =
            got(|out| cuMemPoolImportPointer(out, pool, In(&CUmemPoolPtrExportData { reserved })));
        assert_eq!(cuMemsetD8_v2(addr, 0, 1), INVALID_VALUE);
        assert_eq!(cuMemAllocFromPoolAsync(Out(&mut 0), 8, pool, 0), INVALID_VALUE);
        ok(cuMemPoolSetAccess(pool, In(&access(0)), 1));
        ok(cuMemPoolDestroy(pool));
        assert_eq!(read(addr, 100), [5; 100]);
        ok(cuMemFree_v2(addr));
        assert_eq!(count(c"ipc_mappings"), 0);
    });
}

#[test]
fn virtual_memory_is_shared_only_as_was_asked() {
    const FABRIC: u32 = CU_MEM_HANDLE_TYPE_FABRIC;
    isolated(&[("CUMOCK_FAULTS", "fabric=yes")], &[], || {
        let mut exporter = fork(|importer| {
            start(0);
            let export =
                |handle| tried(|out| cuMemExportToShareableHandle(out, handle, DESCRIPTOR, 0));
            assert_eq!(export(create(0, 0).unwrap()), Err(INVALID_VALUE));
            let handles = [DESCRIPTOR, FABRIC].map(|types| create(types, 0).unwrap());
            let base = reserve(4 * MIB);
            map(base, handles[0]);
            map(base + 2 * MIB, handles[1]);
            ok(cuMemsetD8_v2(base, 6, 4 * MIB));
            let fd = export(handles[0]).unwrap();
            // The descriptor alone keeps the memory.
            ok(cuMemUnmap(base, 2 * MIB));
            ok(cuMemRelease(handles[0]));
            importer.send_descriptor(fd);
            importer.send(
                tried(|out| cuMemExportToShareableHandle(out, handles[1], FABRIC, 0)).unwrap(),
            );
            importer.meet();
        });
        start(0);
        let (fd, fabric) = (exporter.receive_descriptor(), exporter.receive());
        let import =
            |handle, its_type| tried(|out| cuMemImportFromShareableHandle(out, handle, its_type));
        let reopened = File::open(format!("/proc/self/fd/{fd}")).unwrap();
        assert_eq!(import(reopened.as_raw_fd() as usize, DESCRIPTOR), Err(INVALID_VALUE));
        let base = reserve(4 * MIB);
        map(base, import(fd, DESCRIPTOR).unwrap());
        map(base + 2 * MIB, import(fabric.as_ptr() as usize, FABRIC).unwrap());
        exporter.meet();
        exporter.join();
        assert!(read(base, 4 * MIB).iter().all(|&byte| byte == 6));
    });
}

#[test]
fn a_dma_buf_has_whole_pages_and_is_revoked_with_its_memory() {
    isolated(&[], &[], || {
        start(0);
        let page = crate::space::page_size();
        let export = |addr, len| {
            let fd = tried(|out| cuMemGetHandleForAddressRange(out, addr, len, 1, 0))?;
            // SAFETY: the descriptor is ours.
            Ok(unsafe { File::from_raw_fd(fd) })
        };
        let word = |mut file: &File, index: u64| {
            let (mut bytes, label) = ([0; 8], file.stream_position().unwrap());
            file.read_exact_at(&mut bytes, label + 8 * index).unwrap();
            u64::from_ne_bytes(bytes)
        };
        let (addr, base) = (filled(100, 4), reserve(8 * MIB));
        [(0, 1), (2, 1), (4, 0)]
            .into_iter()
            .for_each(|(at, rdma)| map(base + at * MIB, create(0, rdma).unwrap()));
        let managed = got(|out| cuMemAllocManaged(out, page, CU_MEM_ATTACH_GLOBAL));
        let pooled = got(|out| cuMemAllocAsync(out, page, 0));
        for (addr, len) in
            [(addr, 100), (addr + 8, page), (managed, page), (pooled, page), (base, 6 * MIB)]
        {
            assert_eq!(export(addr, len).err(), Some(INVALID_VALUE));
        }
        assert_eq!([managed, pinned(8)].map(|it| cumock_peer_memory(it, 8)), [-2, -1]);
        let across = export(base + MIB, 2 * MIB).unwrap();
        assert_eq!([1, 3, 5].map(|index| word(&across, index)), [2, MIB as u64, MIB as u64]);

        let (file, mut byte) = (export(addr, page).unwrap(), [0]);
        file.read_exact_at(&mut byte, word(&file, 2)).unwrap();
        assert_eq!((byte, word(&file, 0).to_ne_bytes()), ([4], *b"cumockDB"));
        ok(cuMemFree_v2(addr));
        assert_eq!((word(&file, 0), count(c"lingering_bytes")), (0, 2 * MIB as u64));
        drop(file);
        assert_eq!(count(c"lingering_bytes"), 0);
    });
}
