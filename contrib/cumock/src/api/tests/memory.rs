use super::in_child;
use super::rig::*;
use std::os::unix::process::ExitStatusExt;

#[test]
fn the_processor_faults_on_device_memory() {
    let output = in_child(&[], || {
        start(0);
        nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0).unwrap();
        let addr = alloc(8);
        // SAFETY: the kernel checks the address.
        assert_eq!(unsafe { libc::write(2, addr as *const _, 8) }, -1);
        assert_eq!(nix::errno::Errno::last(), nix::errno::Errno::EFAULT);
        assert_ne!(peek(got(|out| cuMemAllocManaged(out, 8, CU_MEM_ATTACH_GLOBAL))), 0);
        eprintln!("touching");
        peek(addr);
    });
    let output = output.unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
    assert!(output.stderr.ends_with(b"touching\n"));
}

#[test]
fn a_freed_address_returns_with_junk_and_a_new_identity() {
    isolated(&[], &[], || {
        start(0);
        let identity = |addr| {
            let handle = got(|out| cuIpcGetMemHandle(out, addr));
            (attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, addr), handle.reserved)
        };
        for len in [1, 5000, MIB, MIB + 1, 9 * MIB] {
            // The first leaves a neighbour in its block, and the second does not.
            for addr in [filled(len, 0), filled(len, 0)].into_iter().rev() {
                let old = identity(addr);
                ok(cuMemFree_v2(addr));
                assert_eq!(alloc(len), addr);
                let new = identity(addr);
                assert!(new.0 != old.0 && new.1 != old.1);
                assert!(!read(addr, len).contains(&0));
                ok(cuMemFree_v2(addr));
            }
        }
        assert_eq!(count(c"device_bytes") + count(c"lingering_bytes"), 0);
    });
}

#[test]
fn a_freed_range_can_become_host_memory() {
    isolated(&[], &["is not allocated"], || {
        start(0);
        let (addr, other) = (alloc(2 * MIB), filled(8, 7));
        ok(cuMemFree_v2(addr));
        assert_eq!(cuMemcpy(addr, other, 8), INVALID_VALUE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: nothing is replaced.
        assert_eq!(unsafe { libc::mmap(addr as *mut _, MIB, 3, flags, -1, 0) } as usize, addr);
        ok(cuMemcpy(addr, other, 8));
        assert_eq!(peek(addr), 7);
        assert_ne!(alloc(2 * MIB), addr);
    });
}

#[test]
fn thousands_of_allocations_share_blocks_and_one_descriptor() {
    isolated(&[], &[], || {
        start(0);
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let all: Vec<_> = (0..8192).map(|index| filled(1000, index as u8)).collect();
        assert_eq!(descriptors(), before + 1);
        let block = |addr: &usize| attribute(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, *addr);
        assert_eq!(all.chunk_by(|a, b| block(a) == block(b)).count(), 4);
        for (index, addr) in all.into_iter().enumerate() {
            assert_eq!(read(addr, 1000), [index as u8; 1000]);
            ok(cuMemFree_v2(addr));
        }
    });
}

#[test]
fn attributes_tell_the_kinds_apart() {
    isolated(&[], &[], || {
        let context = start(1);
        let (device, host, mapped) = (alloc(100), pinned(100), reserve(8 * MIB));
        let managed = got(|out| cuMemAllocManaged(out, 100, CU_MEM_ATTACH_GLOBAL));
        let pooled = got(|out| cuMemAllocAsync(out, 100, 0));
        map(mapped, create(0, 0).unwrap());
        ok(cuCtxSetCurrent(0));
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let of = |addr| {
            let mut values = [0usize; 7];
            let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
            ok(cuPointerGetAttributes(7, In(names.as_ptr()), In(places.as_ptr()), addr));
            values
        };
        assert_eq!(of(device + 99), [2, 0, 1, context, device, 100, 1]);
        assert_eq!(of(managed), [2, 1, 1, context, managed, 100, 0]);
        assert_eq!(of(host), [1, 0, 1, context, host, 100, 0]);
        assert_eq!(of(pooled), [2, 0, 1, 0, pooled, 100, 0]);
        assert_eq!(of(mapped), [2, 0, 0, 0, mapped, 8 * MIB, 0]);
        for unknown in [device + 100, names.as_ptr() as usize] {
            assert_eq!(of(unknown), [0, 0, CU_DEVICE_INVALID as u32 as usize, 0, 0, 0, 0]);
            let one = tried::<usize, _>(|out| cuPointerGetAttribute(out, names[0], unknown));
            assert_eq!(one, Err(INVALID_VALUE));
        }
    });
}

#[test]
fn bad_addresses_are_refused() {
    let complaints = [
        "run past the end",
        "run past the end",
        "not host memory",
        "overlaps",
        "no allocation to free",
        "no allocation to free",
        "no registration",
    ];
    isolated(&[], &complaints, || {
        start(0);
        let (device, host, own) = (alloc(100), pinned(50), vec![0u8; 100].leak().as_ptr() as usize);
        assert_eq!(cuMemcpy(device + 1, own, 100), INVALID_VALUE);
        assert_eq!(cuMemcpy(device, host, 51), INVALID_VALUE);
        assert_eq!(cuMemcpyHtoD_v2(device, alloc(8), 8), INVALID_VALUE);
        ok(cuMemcpy(device, device + 1, 8));
        assert_eq!([device + 1, device, device].map(|it| cuMemFree_v2(it)), [1, 0, 1]);
        assert_eq!(cuMemHostRegister_v2(alloc(8), 8, 0), INVALID_VALUE);
        ok(cuMemHostRegister_v2(own, 100, 0));
        assert_eq!(cuMemHostRegister_v2(own + 99, 1, 0), HOST_MEMORY_ALREADY_REGISTERED);
        assert_eq!([own; 2].map(|it| cuMemHostUnregister(it)), [0, HOST_MEMORY_NOT_REGISTERED]);
        assert_eq!([count(c"pinned_bytes"), count(c"pinned_peak")], [50, 150]);
    });
}

/// As PyTorch's expandable segments do: one reservation, whose pages come and go.
#[test]
fn a_segment_grows_and_shrinks_under_one_address() {
    let complaints =
        ["no such access", "not whole mappings", "run past the end", "still has mappings"];
    isolated(&[], &complaints, || {
        start(0);
        let base = reserve(1 << 30);
        let (second, pattern) = (base + 2 * MIB, (0..6 * MIB).map(|it| (it % 251) as u8));
        let pattern: Vec<_> = pattern.collect();
        let handles = [(); 3].map(|()| create(0, 0).unwrap());
        for (index, handle) in handles.into_iter().enumerate() {
            ok(cuMemMap(base + index * 2 * MIB, 2 * MIB, 0, handle, 0));
            ok(cuMemRelease(handle));
        }
        assert_eq!(cuMemsetD8_v2(base, 0, 1), INVALID_VALUE);
        ok(cuMemSetAccess(base, 6 * MIB, In(&access(0)), 1));
        ok(cuMemcpyHtoD_v2(base, pattern.as_ptr() as usize, 6 * MIB));
        assert!(read(base + MIB + 1, 4 * MIB) == pattern[MIB + 1..5 * MIB + 1]);
        assert_eq!(attribute(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, second + 5), second);
        assert_eq!(got(|out| cuMemRetainAllocationHandle(out, second + 5)), handles[1]);
        ok(cuMemRelease(handles[1]));

        let id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, second);
        assert_eq!(cuMemUnmap(second, MIB), INVALID_VALUE);
        ok(cuMemUnmap(second, 2 * MIB));
        assert_eq!(count(c"device_bytes"), 4 * MIB as u64);
        assert_eq!(cuMemsetD8_v2(second - 1, 0, 2), INVALID_VALUE);
        map(second, create(0, 0).unwrap());
        assert_ne!(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, second), id);
        assert_eq!(read(second - 1, 2), [pattern[2 * MIB - 1], 0xcd]);
        assert_eq!(cuMemAddressFree(base, 1 << 30), INVALID_VALUE);
        ok(cuMemUnmap(base, 6 * MIB));
        ok(cuMemAddressFree(base, 1 << 30));
    });
}
