use super::rig::*;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

#[test]
fn a_copy_neither_reads_nor_writes_until_its_own_stream_is_asked() {
    for (delay, queries) in [("0", 0..=0), ("5", 5..=10)] {
        isolated(&[("CUMOCK_DELAY", delay)], &[], || {
            start(0);
            let (from, middle, to, other) = (pinned(1), alloc(1), pinned(3), filled(1, 9));
            let (first, second) = (stream(), stream());
            ok(cuMemcpyAsync(to + 2, other, 1, first));
            ok(cuMemcpyAsync(middle, from, 1, second));
            ok(cuMemcpyAsync(to, middle, 1, second));
            let event = recorded(second);
            ok(cuMemcpyAsync(to + 1, middle, 1, second));
            poke(from, 7);
            assert_eq!((peek(to), count(c"pending_copies")), (0xcd, 4));
            assert!(queries.contains(&poll(event)));
            assert_eq!([to, to + 1, to + 2].map(peek), [7, 0xcd, 0xcd]);
            ok(cuStreamWaitEvent(second, recorded(first), 0));
            ok(cuStreamSynchronize(second));
            assert_eq!([to, to + 1, to + 2].map(peek), [7, 7, 9]);
            assert_eq!([c"bytes_h2d", c"bytes_d2h", c"cuMemcpyAsync"].map(count), [1, 3, 4]);
        });
    }
}

#[test]
fn pageable_memory_is_copied_within_the_call_unless_the_gpu_can_page() {
    for (faults, early) in [("", true), ("pageable=late", false)] {
        isolated(&[("CUMOCK_FAULTS", faults)], &[], || {
            start(0);
            let (host, device, stream) =
                (vec![1u8; 2].leak().as_ptr() as usize, alloc(1), stream());
            ok(cuMemcpyAsync(device, host, 1, stream));
            poke(host, 2);
            assert_eq!(read(device, 1), [0xcd]);
            poke(host + 1, 0);
            ok(cuMemcpyAsync(host + 1, device, 1, stream));
            assert_eq!(peek(host + 1), u8::from(early));
            ok(cuStreamSynchronize(stream));
            assert_eq!(peek(host + 1), if early { 1 } else { 2 });
        });
    }
}

#[test]
fn a_synchronous_call_may_return_early_without_sync_memops() {
    isolated(&[("CUMOCK_FAULTS", "sync=late")], &[], || {
        start(0);
        let (device, host, stream) = (alloc(1), pinned(1), stream());
        let write_and_read = |value: u8| {
            ok(cuMemcpyHtoD_v2(device, &raw const value as usize, 1));
            ok(cuMemcpyAsync(host, device, 1, stream));
            ok(cuStreamSynchronize(stream));
            peek(host)
        };
        assert_eq!(write_and_read(1), 0xcd);
        ok(cuPointerSetAttribute(In(&1), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device));
        assert_eq!(write_and_read(2), 2);
    });
}

#[test]
fn only_blocking_streams_wait_for_the_default_stream() {
    isolated(&[], &[], || {
        start(0);
        let (gate, device) = (pinned(4), alloc(1));
        let (blocking, free) = (got(|out| cuStreamCreate(out, 0)), stream());
        ok(cuStreamWaitValue32_v2(0, gate, 0xcdcd_cd01, CU_STREAM_WAIT_VALUE_EQ));
        ok(cuMemsetD8Async(device, 1, 1, blocking));
        ok(cuMemsetD8Async(device, 2, 1, free));
        poll(recorded(free));
        assert!((0..100).all(|_| cuStreamQuery(blocking) == NOT_READY));
        poke(gate, 1);
        assert_eq!(read(device, 1), [1]);
        ok(cuCtxSynchronize());
        assert_eq!([c"default_stream_uses", c"context_waits"].map(count), [2, 1]);
    });
}

#[test]
fn a_host_function_runs_while_the_program_sleeps() {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    extern "C" fn look(addr: usize) {
        assert_eq!(cuInit(0), NOT_PERMITTED);
        SEEN.store(peek(addr).into(), SeqCst);
    }
    isolated(&[("CUMOCK_FAULTS", "copies=held")], &["must not call"], || {
        start(0);
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let (before, host, stream) = (threads(), pinned(1), stream());
        let device = filled(1, 7);
        ok(cuMemcpyAsync(host, device, 1, stream));
        ok(cuLaunchHostFunc(stream, Some(look), host));
        ok(cuMemsetD8Async(host, 8, 1, stream));
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!((SEEN.load(SeqCst), threads()), (0, before + 1));
        set_faults(c"");
        while threads() != before {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(SEEN.load(SeqCst), 7);
    });
}

#[test]
fn memory_must_outlast_its_copies() {
    isolated(&[], &["cuMemFree_v2: a copy", "cuMemFreeHost: a copy"], || {
        start(0);
        let (device, host, stream) = (alloc(8), pinned(8), stream());
        ok(cuMemcpyAsync(host, device, 8, stream));
        ok(cuMemFree_v2(device));
        let pooled = got(|out| cuMemAllocAsync(out, 8, stream));
        ok(cuMemcpyAsync(pooled, host, 8, stream));
        ok(cuMemFreeAsync(pooled, stream));
        assert_eq!(count(c"device_bytes"), 8);
        ok(cuMemFreeHost(host));
        ok(cuStreamSynchronize(stream));
        assert_eq!(count(c"device_bytes"), 0);
    });
}

#[test]
fn a_batch_is_late_unordered_and_checked() {
    isolated(&[], &["legacy default", "attributes", "run past"], || {
        start(0);
        let (host, stream, failed) = (pinned(1), stream(), std::cell::Cell::new(0));
        let (to, from) = ([host; 2], [filled(1, 1), filled(1, 2)]);
        let batch = |lens: [usize; 2], order, stream| {
            let attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
            let (to, from, lens) = (In(to.as_ptr()), In(from.as_ptr()), In(lens.as_ptr()));
            cuMemcpyBatchAsync(
                to,
                from,
                lens,
                2,
                In(&attributes),
                In(&0),
                1,
                Out(failed.as_ptr()),
                stream,
            )
        };
        assert_eq!(batch([1, 1], 1, 0), INVALID_VALUE);
        assert_eq!((batch([1, 1], 0, stream), failed.get()), (INVALID_VALUE, usize::MAX));
        assert_eq!((batch([1, 2], 1, stream), failed.get()), (INVALID_VALUE, 1));
        ok(batch([1, 1], 1, stream));
        assert_eq!((peek(host), count(c"pending_copies")), (0xcd, 2));
        poll(recorded(stream));
        assert_eq!(peek(host), 1);
    });
}

#[test]
fn a_query_on_another_thread_spoils_a_capture_unless_it_is_relaxed() {
    isolated(&[], &[], || {
        start(0);
        let (captured, event) = (stream(), recorded(stream()));
        for (mut mode, codes) in [
            (CU_STREAM_CAPTURE_MODE_RELAXED, [0, 0]),
            (
                CU_STREAM_CAPTURE_MODE_GLOBAL,
                [STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED],
            ),
        ] {
            ok(cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
            let other = std::thread::spawn(move || {
                ok(cuThreadExchangeStreamCaptureMode(Out(&mut mode)));
                cuEventQuery(event)
            });
            assert_eq!([other.join().unwrap(), cuStreamEndCapture(captured, Out(&mut 0))], codes);
        }
    });
}
