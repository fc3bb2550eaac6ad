use super::in_child;
use super::rig::*;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

#[test]
fn a_named_call_fails_when_it_is_told_to() {
    isolated(&[("CUMOCK_FAULTS", "cuMemAlloc=OUT_OF_MEMORY@2")], &["expected a function"], || {
        start(0);
        let three = || [(); 3].map(|()| cuMemAlloc_v2(Out(&mut 0), MIB));
        assert_eq!(three(), [0, OUT_OF_MEMORY, 0]);
        set_faults(c"cuMemAlloc_v2=999@2+");
        assert_eq!(cumock_set_faults(In(c"cuMemAllot=UNKNOWN".as_ptr())), libc::EINVAL);
        assert_eq!(three(), [0, UNKNOWN, UNKNOWN]);
        set_faults(c"memory=4m");
        assert_eq!(three(), [0, OUT_OF_MEMORY, OUT_OF_MEMORY]);
        assert_eq!(count(c"cuMemAlloc"), 9);
    });
}

#[test]
fn a_failed_copy_poisons_its_context_alone() {
    static STATUS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn callback(_: CUstream, status: CUresult, _: usize) {
        STATUS.store(status, SeqCst);
    }
    extern "C" fn never(_: usize) {
        std::process::abort();
    }
    isolated(&[("CUMOCK_FAULTS", "sticky=ECC_UNCORRECTABLE@2,copies=held")], &[], || {
        start(0);
        let (host, device, stream) = (pinned(3), filled(1, 7), stream());
        (0..3).for_each(|index| ok(cuMemcpyAsync(host + index, device, 1, stream)));
        ok(cuLaunchHostFunc(stream, Some(never), 0));
        ok(cuStreamAddCallback(stream, Some(callback), 0, 0));
        let event = recorded(stream);
        let codes = [cuEventSynchronize(event), STATUS.load(SeqCst), cuMemAlloc_v2(Out(&mut 0), 1)];
        assert_eq!(codes, [ECC_UNCORRECTABLE; 3]);
        assert_eq!([host, host + 1, host + 2].map(peek), [7, 0xcd, 0xcd]);
        start(1);
        assert_eq!(read(filled(1, 8), 1), [8]);
    });
}

#[test]
fn features_can_be_missing() {
    isolated(&[("CUMOCK_FAULTS", "peer=none,rdma=none,pools=none")], &[], || {
        let (peer, _) = (start(1), start(0));
        assert_eq!(got(|out| cuDeviceCanAccessPeer(out, 0, 1)), 0);
        assert_eq!(cuCtxEnablePeerAccess(peer, 0), PEER_ACCESS_UNSUPPORTED);
        assert_eq!(
            got(|out| cuDeviceGetAttribute(out, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0)),
            0
        );
        assert_eq!(cumock_peer_memory(alloc(8), 8), -2);
        assert_eq!(cuMemAllocAsync(Out(&mut 0), 8, 0), NOT_SUPPORTED);
        assert_eq!(create(CU_MEM_HANDLE_TYPE_FABRIC, 0), Err(NOT_PERMITTED));
        set_faults(c"vmm=none");
        assert_eq!(create(0, 0), Err(NOT_SUPPORTED));
        assert_eq!(
            [0; 2].map(|_| cuCtxEnablePeerAccess(peer, 0)),
            [0, PEER_ACCESS_ALREADY_ENABLED]
        );
    });
}

#[test]
fn a_bad_setting_is_named() {
    isolated(&[("CUMOCK_DEVICES", "many")], &["error: CUMOCK_DEVICES"], || {
        assert_eq!(cuInit(0), INVALID_VALUE);
    });
}

#[test]
fn misuse_can_abort() {
    let output = in_child(&[("CUMOCK_MISUSE", "abort")], || {
        nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0).unwrap();
        ok(cuInit(0));
        cuCtxSynchronize();
    });
    assert_eq!(output.unwrap().status.signal(), Some(libc::SIGABRT));
}

#[test]
fn the_counts_are_written_at_exit() {
    let output = in_child(&[("CUMOCK_STATS", "/dev/stderr")], || {
        start(0);
        read(alloc(5), 5);
    });
    let text = String::from_utf8(output.unwrap().stderr).unwrap();
    for line in ["calls 5", "bytes_d2h 5", "cuMemcpyDtoH 1", "contexts 1"] {
        assert!(text.lines().any(|it| it == line), "{line}:\n{text}");
    }
}
