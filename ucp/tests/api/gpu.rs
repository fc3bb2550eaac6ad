//! Buffers in GPU memory, on the mock driver, whose device memory faults if the processor touches it.

use std::{
    env, fs,
    os::unix::fs::symlink,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    process::Command,
    rc::Rc,
    sync::{Arc, mpsc},
    thread,
};

use ucp::{
    AmId, Buf, Context, GpuBuf, Iov,
    MemoryKind::{self, Cuda, CudaManaged, Host},
    Part, Region, Rights, Status, Tag,
};

use crate::{common::on, pair::Pair};

/// Runs the calling test again in a process that finds the mock as its driver.
fn on_the_mock(test: impl FnOnce(&Context)) {
    const INSIDE: &str = "RUCX_TEST_ON_THE_MOCK";
    if env::var_os(INSIDE).is_some() {
        return on("posix,cuda", test);
    }
    let (program, name) =
        (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let mock = program.parent().unwrap().with_file_name("libcumock.so");
    assert!(mock.exists(), "the mock driver is missing; run `cargo build --workspace`");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name.replace("::", "-"));
    let _usually_absent = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    symlink(mock, folder.join("libcuda.so.1")).unwrap();
    let mut command = Command::new(program);
    command.args(["--exact", &name]).env(INSIDE, "y").env("LD_LIBRARY_PATH", folder);
    let ended = command.output().unwrap();
    let said = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    let is_clean =
        ended.status.success() && said.contains(" 1 passed") && !said.contains("cumock: ");
    assert!(is_clean, "{}: {said}", ended.status);
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

fn zeros(kind: MemoryKind, len: usize) -> GpuBuf {
    GpuBuf::allocate(kind, 0, len).unwrap()
}

#[test]
fn copies_are_checked_against_the_buffer() {
    on_the_mock(|_| {
        for (kind, device) in [(Cuda, 1), (CudaManaged, 0)] {
            let buf = GpuBuf::allocate(kind, device, 6).unwrap();
            assert_eq!((buf.kind(), buf.device(), buf.len()), (kind, device, 6));
            buf.write(2, b"abc").unwrap();
            for (offset, len) in [(4, 3), (7, 0), (usize::MAX, 2)] {
                let errors =
                    [buf.write(offset, &vec![9; len]), buf.read(offset, &mut vec![0; len])];
                assert_eq!(errors.map(|it| it.unwrap_err().status()), [Status::InvalidParam; 2]);
            }
            assert_eq!(buf.to_vec().unwrap(), b"\0\0abc\0");
            let empty = GpuBuf::from_slice(kind, device, &[]).unwrap();
            assert_eq!(
                (empty.kind(), empty.device(), empty.to_vec().unwrap()),
                (kind, device, vec![])
            );
        }
        assert_eq!(GpuBuf::allocate(Host, 0, 1).unwrap_err().status(), Status::InvalidParam);
        assert!(
            GpuBuf::allocate(Cuda, 99, 1).is_err() && GpuBuf::allocate(Cuda, 0, 1 << 50).is_err()
        );
    });
}

#[test]
#[allow(unsafe_code)]
fn wrapped_memory_must_be_a_gpus_and_keeps_its_owner_until_the_operation_ends() {
    on_the_mock(|context| {
        let (mut pair, data) = (Pair::new(context), pattern(1 << 20));
        let owner = Arc::new(GpuBuf::from_slice(Cuda, 0, &data).unwrap());
        // SAFETY: the owner keeps the bytes of each range that is accepted.
        let wrap = |start, len| unsafe { GpuBuf::from_raw(start, len, Arc::clone(&owner)) };
        assert!(wrap(data.as_ptr().cast_mut(), 8).is_err(), "host memory");
        assert!(
            wrap(owner.as_ptr(), 1 << 30).is_err() && wrap(owner.as_ptr(), usize::MAX).is_err()
        );

        let tail = wrap(owner.as_ptr().wrapping_add(5), data.len() - 5).unwrap();
        drop(pair.to_b.tag_send(Tag(1), tail));
        pair.until(|pair| pair.b.tag_probe(Tag(1)).is_some());
        assert_eq!(Arc::strong_count(&owner), 2);
        assert!(pair.wait(pair.b.tag_recv(Tag(1), vec![0; data.len() - 5])).buf == data[5..]);
        pair.until(|_| Arc::strong_count(&owner) == 1);
    });
}

#[test]
fn each_holder_is_a_buffer() {
    on_the_mock(|context| {
        let mut pair = Pair::new(context);
        for len in [2, 100, 100_000] {
            let (data, half) = (pattern(len), len / 2);
            let (from, to) =
                (Rc::new(GpuBuf::from_slice(Cuda, 0, &data).unwrap()), zeros(Cuda, len));
            let swapped = [half..len, 0..half].map(|range| Part::new(Rc::clone(&from), range));
            let sent = pair.to_b.tag_send(Tag(1), Iov(swapped.into()));
            pair.b.scope(|scope| {
                let halves = Iov(vec![Part::new(&to, half..len), Part::new(&to, 0..half)]);
                let mut receive = scope.tag_recv(Tag(1), scope.lend(halves));
                while !receive.is_done() {
                    pair.a.progress();
                    scope.progress();
                }
                receive.try_take().unwrap().result.unwrap();
            });
            pair.wait(sent).result.unwrap();
            assert!(to.to_vec().unwrap() == data);

            let sent = pair.to_b.stream_send(Box::new(to));
            let done = pair.wait(pair.to_a.stream_recv_all(Arc::new(zeros(CudaManaged, len))));
            assert!(done.into_result().unwrap().1.to_vec().unwrap() == data);
            pair.wait(sent).result.unwrap();
        }
        let outside = pair.wait(pair.to_b.tag_send(Tag(1), Part::new(zeros(Cuda, 4), 2..5)));
        assert_eq!(outside.result.unwrap_err().status(), Status::InvalidParam);
    });
}

#[test]
fn a_payload_that_is_here_is_copied_to_the_gpu() {
    on_the_mock(|context| {
        let (mut pair, (sender, receives)) = (Pair::new(context), mpsc::channel());
        pair.b.on_am(AmId(0), move |_, message| {
            assert!(message.data().is_some());
            sender.send(message.receive(zeros(Cuda, 4))).unwrap();
        });
        for (text, status) in [("abcd", None), ("efghi", Some(Status::Truncated))] {
            let _sent = pair.to_b.am_send(AmId(0), &[], text);
            let mut receive = None;
            pair.until(|_| {
                receive = receives.try_recv().ok();
                receive.is_some()
            });
            let done = pair.wait(receive.unwrap());
            assert_eq!(done.result.err().map(|error| error.status()), status);
            assert_eq!(done.buf.to_vec().unwrap(), &text.as_bytes()[..4]);
        }
    });
}

#[test]
fn a_region_on_a_gpu_is_never_touched_by_the_processor() {
    fn check<B: 'static>(pair: &mut Pair, region: Region<B>) -> Region<B> {
        let remote = pair.to_b.import(region.key()).unwrap();
        assert_eq!((region.kind(), remote.kind()), (Cuda, Cuda));
        region.write(0, b"ab").unwrap();
        pair.wait(remote.put(2, "cd")).result.unwrap();
        pair.settle();
        assert_eq!(pair.wait(remote.get(1, vec![0; 3])).buf, b"bcd");

        let sent = pair.to_a.tag_send(Tag(1), Part::new(region, 1..3));
        assert_eq!(pair.wait(pair.a.tag_recv(Tag(1), vec![0; 2])).buf, b"bc");
        let (region, mut bytes) = (pair.wait(sent).buf.buf, [9; 5]);
        region.read(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"abcd\0");
        assert!(region.read(4, &mut bytes).is_err());
        let refusals = [region.atomic_u32(0).err(), region.atomic_u64(0).err()];
        assert_eq!(refusals.map(|it| it.unwrap().status()), [Status::Unsupported; 2]);
        assert!(catch_unwind(AssertUnwindSafe(|| region.span())).is_err());
        region
    }
    on_the_mock(|context| {
        let mut pair = Pair::new(context);
        check(&mut pair, Region::allocate_on(context, Cuda, 0, 8, Rights::all()).unwrap());
        let mapped = Region::map(context, Part::new(zeros(Cuda, 16), 8..16), Rights::all());
        let buf = check(&mut pair, mapped.unwrap()).unmap().buf;
        assert_eq!(buf.to_vec().unwrap(), b"\0\0\0\0\0\0\0\0abcd\0\0\0\0");
    });
}
