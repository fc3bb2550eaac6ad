//! A driver that refuses something, or whose copies fail.

use std::{mem::ManuallyDrop, sync::Arc};

use ucp::{Status, Tag};

use super::{LONG, Way, carry, inject, lane_way, needs, partner::Partner, way};
use crate::{
    harness::{
        Buffer, assert_same,
        cuda::{Context, Memory},
        set_faults, skip,
    },
    protocol::{
        log::Log,
        site::{Site, blank, data, mapped, pair, payload},
    },
};

cases![
    a_refused_export_leaves_the_lane_with_one_warning,
    a_refused_import_leaves_the_lane_with_one_warning,
    refused_pinning_leaves_ordinary_memory_with_one_warning,
    a_refused_registration_leaves_staging_with_one_warning,
    without_dma_buf_an_adapter_takes_peer_memory,
    one_side_may_stage_while_the_other_does_not,
    a_copy_that_is_refused_fails_a_request_and_hangs_none,
    a_copy_that_fails_late_fails_a_request_and_hangs_none,
];

/// Trades two new allocations while both drivers have `faults`, and gives this process's warnings.
fn trade_with(faults: &str, way: Way) -> String {
    inject(faults);
    let log = Log::new();
    let mut partner = Partner::with_settings(&log.at("warn"), &[("LOG_LEVEL", "error")]);
    partner.inject(faults);
    for seed in 0..2 {
        let memory = Arc::new(Memory::device(Context::primary(0), LONG));
        partner.trade_by(way, seed, || Buffer::over(&memory));
    }
    log.text()
}

#[track_caller]
fn assert_one(warnings: &str, topic: &str) {
    assert!(warnings.lines().count() == 1 && warnings.contains(topic), "{warnings}");
}

fn a_refused_export_leaves_the_lane_with_one_warning() {
    needs(Way::Ipc);
    assert_one(&trade_with("cuIpcGetMemHandle=NOT_SUPPORTED", lane_way()), "cuda_ipc");
}

fn a_refused_import_leaves_the_lane_with_one_warning() {
    needs(Way::Ipc);
    assert_one(&trade_with("cuIpcOpenMemHandle=MAP_FAILED", lane_way()), "cuda_ipc");
}

fn refused_pinning_leaves_ordinary_memory_with_one_warning() {
    needs(Way::Staged);
    let warnings = trade_with("cuMemHostRegister=OUT_OF_MEMORY", Way::Staged);
    assert_eq!(warnings.matches("unpinned").count(), 1, "{warnings}");
}

fn a_refused_registration_leaves_staging_with_one_warning() {
    needs(Way::Direct);
    assert_one(&trade_with("dmabuf=none", Way::Staged), "GPU");
}

fn without_dma_buf_an_adapter_takes_peer_memory() {
    needs(Way::Direct);
    set_faults("peermem=loaded");
    inject("dmabuf=none");
    let (mut site, ab, ba) = pair(&[]);
    carry(&mut site, [&ab, &ba], data(LONG), blank(LONG)).assert_is(Way::Direct, LONG, "a message");
}

fn one_side_may_stage_while_the_other_does_not() {
    needs(Way::Direct);
    inject("dmabuf=none");
    let mut partner = Partner::new(&[("LOG_LEVEL", "error")]);
    let memory = Arc::new(Memory::device(Context::primary(0), LONG));
    let [received, sent, ..] = partner.trade(1, || Buffer::over(&memory));
    assert_eq!([received.to_host, received.from_host], [0, LONG as u64]);
    assert_eq!([sent.to_host, sent.from_host], [LONG as u64, 0]);
}

/// Makes each copy of a message, a put and a get fail in its turn, by the faults for its number.
fn copies_fail(faults: fn(usize) -> String) {
    if way() == Way::Direct {
        skip("its long transfers take no copy; `rc_verbs_cuda_staged` has this on an adapter");
    }
    type Operation = fn(&mut Site, [&ucp::Endpoint; 2], [Buffer; 2]) -> ucp::Result<Buffer>;
    let message: Operation = |site, [ab, ba], [from, to]| {
        let mut received = ba.handle().tag_recv(Tag(1), to);
        let sent = site.wait(ab.tag_send(Tag(1), from)).result;
        // A message that never began leaves its receive for the next.
        sent.is_err().then(|| (site.linger(), received.cancel()));
        let received = site.wait(received).into_result();
        sent.and(received.map(|it| it.1))
    };
    let put: Operation = |site, [ab, ba], [from, to]| {
        let region = mapped(ba.handle(), to);
        let put = site.wait(ab.import(region.key()).unwrap().put(0, from)).result;
        put.and(site.wait(ab.flush()).result).map(|()| region.unmap())
    };
    let get: Operation = |site, [ab, ba], [from, to]| {
        let region = mapped(ba.handle(), from);
        site.wait(ab.import(region.key()).unwrap().get(0, to)).into_result().map(|it| it.1)
    };
    for (name, operation) in [("message", message), ("put", put), ("get", get)] {
        for (len, number) in [(100, 1), (100, 2), (LONG, 1), (LONG, 2), (LONG, 5)] {
            let (mut site, ab, ba) = pair(&[("LOG_LEVEL", "fatal")]);
            // A failure may spoil the context, and then only its end frees the memory.
            let context = Context::create(0);
            let buffers = [payload(len), vec![0; len]].map(|bytes| {
                let memory = ManuallyDrop::new(Arc::new(Memory::device(context, len)));
                memory.write(&bytes);
                Buffer::over(&memory)
            });
            inject(&faults(number));
            let outcome = operation(&mut site, [&ab, &ba], buffers);
            inject("");
            println!("a {name} of {len} with copy {number}: {:?}", outcome.as_ref().map(drop));
            match outcome {
                // It has taken fewer copies, or another way.
                Ok(got) => {
                    assert!(number > 1 || way() == Way::Ipc, "a {name} has hidden the failure");
                    assert_same(&got, &payload(len), name);
                }
                Err(error) => assert_ne!(error.status(), Status::Canceled, "{error}"),
            }
            let third = site.add();
            let (near, far) = site.join(ab.handle(), &third);
            site.passes(&near, &far);
            drop((site, ab, ba, near, far, third));
            context.destroy();
        }
    }
}

fn a_copy_that_is_refused_fails_a_request_and_hangs_none() {
    copies_fail(|number| {
        format!("cuMemcpyAsync=UNKNOWN@{number},cuMemcpyBatchAsync=UNKNOWN@{number}")
    });
}

fn a_copy_that_fails_late_fails_a_request_and_hangs_none() {
    copies_fail(|number| format!("sticky=ILLEGAL_ADDRESS@{number}"));
}
