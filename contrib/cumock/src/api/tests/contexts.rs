use super::rig::*;
use super::sharing::fork;

#[test]
fn nothing_works_before_init_or_in_a_child_or_after_exit() {
    extern "C" fn late() {
        if tried::<i32, _>(|out| cuDeviceGetCount(out)) != Err(DEINITIALIZED) {
            std::process::abort();
        }
    }
    isolated(&[], &[], || {
        assert_eq!(tried::<usize, _>(|out| cuCtxGetCurrent(out)), Err(NOT_INITIALIZED));
        // SAFETY: the handler lives as long as the process.
        unsafe { libc::atexit(late) };
        start(0);
        fork(|_| assert_eq!([cuInit(0), cuCtxSynchronize()], [NOT_INITIALIZED; 2])).join();
    });
}

#[test]
fn work_needs_its_own_context() {
    let complaints =
        ["no current context", "belongs to context", "two contexts", "is empty", "never popped"];
    isolated(&[], &complaints, || {
        let first = start(0);
        let (own, addr) = (stream(), alloc(2));
        let other = std::thread::spawn(move || cuMemcpyAsync(addr, addr + 1, 1, own));
        assert_eq!(other.join().unwrap(), INVALID_CONTEXT);
        let second = got(|out| cuCtxCreate_v2(out, 0, 1));
        assert_eq!(cuMemcpyAsync(addr, addr + 1, 1, own), INVALID_HANDLE);
        assert_eq!(cuEventRecord(recorded(stream()), own), INVALID_HANDLE);
        assert_eq!(
            [c"context_depth", c"contexts/1", c"streams/0", c"events/1"].map(count),
            [2, 1, 1, 1]
        );
        let popped = [(); 3].map(|()| tried(|out| cuCtxPopCurrent_v2(out)));
        assert_eq!(popped, [Ok(second), Ok(first), Err(INVALID_CONTEXT)]);
        assert!((0..100).any(|_| cuCtxPushCurrent_v2(first) != 0));
    });
}

#[test]
fn a_context_takes_its_resources_with_it() {
    let complaints = ["was destroyed", "is no stream", "is no event", "is not retained"];
    isolated(&[], &complaints, || {
        let context = start(0);
        let id = |context| tried::<u64, _>(|out| cuCtxGetId(context, out));
        let (old, own) = (id(context), stream());
        let (event, _, _) = (recorded(own), alloc(100), pinned(100));
        got(|out| cuMemAllocAsync(out, 7, own));
        ok(cuDevicePrimaryCtxReset_v2(0));
        assert_eq!(id(context), Err(CONTEXT_IS_DESTROYED));
        assert_eq!([c"contexts", c"pinned_bytes", c"device_bytes"].map(count), [0, 0, 7]);
        assert_eq!(cuCtxSynchronize(), CONTEXT_IS_DESTROYED);
        assert_eq!(start(0), context);
        assert_ne!(id(context).unwrap(), old.unwrap());
        assert_eq!([cuStreamQuery(own), cuEventQuery(event)], [INVALID_HANDLE; 2]);
        assert_eq!([0; 3].map(|it| cuDevicePrimaryCtxRelease_v2(it)), [0, 0, INVALID_CONTEXT]);

        let created = got(|out| cuCtxCreate_v2(out, 0, 0));
        let old = id(created);
        ok(cuCtxDestroy_v2(created));
        assert_eq!(got(|out| cuCtxCreate_v2(out, 0, 1)), created);
        assert_ne!(id(created).unwrap(), old.unwrap());
        assert_eq!(count(c"contexts_started"), 4);
    });
}

#[test]
fn visible_devices_are_renumbered() {
    for visible in ["2,0", "GPU-c2,0,7,1"] {
        let variables = [
            ("CUMOCK_DEVICES", "3"),
            ("CUDA_VISIBLE_DEVICES", visible),
            ("CUMOCK_PCI", "0000:1b:00.0"),
        ];
        isolated(&variables, &[], || {
            ok(cuInit(0));
            assert_eq!(got(|out| cuDeviceGetCount(out)), 2);
            let bus_id = |device| tried::<[u8; 13], _>(|out| cuDeviceGetPCIBusId(out, 13, device));
            let wanted = [Ok(*b"0000:E2:00.0\0"), Ok(*b"0000:1B:00.0\0"), Err(INVALID_DEVICE)];
            assert_eq!([0, 1, 2].map(bus_id), wanted);
            assert_eq!(got(|out| cuDeviceGetUuid_v2(out, 0)).bytes[0], 0xc2);
        });
    }
    isolated(&[("CUDA_VISIBLE_DEVICES", "")], &[], || assert_eq!(cuInit(0), NO_DEVICE));
}

#[test]
fn the_version_chooses_the_entry_points() {
    let find = |version| {
        tried(|out| cuGetProcAddress(In(c"cuMemcpyBatchAsync".as_ptr()), out, version, 0))
    };
    let (old, new) =
        (cuMemcpyBatchAsync as *const () as usize, cuMemcpyBatchAsync_v2 as *const () as usize);
    isolated(&[], &[], || assert_eq!([12070, 12090, 13000].map(find), [Ok(0), Ok(old), Ok(new)]));
    isolated(&[("CUMOCK_VERSION", "12080")], &["no such symbol"], || {
        assert_eq!([12080, 13000].map(find), [Ok(old), Err(INVALID_VALUE)]);
        assert_eq!(cuCtxSynchronize_v2(start(0)), NOT_SUPPORTED);
    });
}
