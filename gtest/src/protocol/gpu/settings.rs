//! What `UCX_TLS` allows of GPU memory.

use std::sync::Arc;

use ucp::{MemoryKind, Region, Rights, Status, Tag};

use super::{LONG, Way, carry, needs, partner::Partner};
use crate::{
    harness::{
        Buffer, assert_same,
        cuda::{Context, Memory},
    },
    protocol::site::{blank, data, pair, payload, protocols},
};

cases![
    ipc_needs_its_name_or_no_list,
    ipc_needs_the_consent_of_both_sides,
    ruling_out_copies_refuses_gpu_buffers_with_the_remedy,
];

fn ipc_needs_its_name_or_no_list() {
    needs(Way::Ipc);
    for (tls, way) in [
        ("all", Way::Ipc),
        ("^rc_verbs", Way::Ipc),
        ("sm,cuda", Way::Ipc),
        ("sm,cuda_ipc", Way::Ipc),
        ("tcp,cuda_copy,cuda_ipc", Way::Ipc),
        ("sm", Way::Staged),
        ("sm,cuda_copy", Way::Staged),
        ("^cuda_ipc", Way::Staged),
    ] {
        let (mut site, ab, ba) = pair(&[("TLS", tls), ("NET_DEVICES", "lo")]);
        carry(&mut site, [&ab, &ba], data(LONG), blank(LONG)).assert_is(way, LONG, tls);
        let has_ipc = protocols(&ab).iter().any(|it| it.protocol == ucp::Protocol::RendezvousIpc);
        assert_eq!(has_ipc, way == Way::Ipc, "{tls}");
    }
}

fn ipc_needs_the_consent_of_both_sides() {
    needs(Way::Ipc);
    let memory = Arc::new(Memory::device(Context::primary(0), LONG));
    for [own, theirs] in [["posix", "posix,cuda"], ["posix,cuda", "posix"]] {
        let mut partner = Partner::with_settings(&[("TLS", own)], &[("TLS", theirs)]);
        partner.trade_by(Way::Staged, 1, || Buffer::over(&memory));
    }
}

fn ruling_out_copies_refuses_gpu_buffers_with_the_remedy() {
    needs(Way::Ipc);
    for tls in ["^cuda", "^cuda_copy"] {
        let (mut site, ab, ba) = pair(&[("TLS", tls), ("NET_DEVICES", "lo")]);
        let (b, region) = (ba.handle(), ba.handle().expose(LONG).unwrap());
        let remote = ab.import(region.key()).unwrap();
        assert!(protocols(&ab).is_empty() && b.context().memory_kinds() == [MemoryKind::Host]);
        for error in [
            site.wait(ab.tag_send(Tag(1), data(8))).result.unwrap_err(),
            site.wait(ab.stream_send(data(LONG))).result.unwrap_err(),
            site.wait(b.tag_recv(Tag(1), blank(8))).result.unwrap_err(),
            site.wait(remote.put(0, data(8))).result.unwrap_err(),
            site.wait(remote.get(0, blank(LONG))).result.unwrap_err(),
            Region::map(b.context(), blank(8), Rights::all()).unwrap_err(),
            Region::allocate_on(b.context(), MemoryKind::Cuda, 0, 8, Rights::all()).unwrap_err(),
        ] {
            let is_clear = error.to_string().contains("UCX_TLS");
            assert!(error.status() == Status::Unsupported && is_clear, "{tls}: {error:?}");
        }
        site.ok(ab.tag_send(Tag(1), payload(100)));
        assert_same(&site.ok(b.tag_recv(Tag(1), vec![0; 100])).1, &payload(100), "host memory");
    }
}
