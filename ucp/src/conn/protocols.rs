//! Which protocol carries which size on a set of lanes, worked out once from their nominal costs.

use ucs::{Settings, settings::RndvScheme};
use uct::{Caps, IfaceAttr, MdAttr, Medium};

use super::Rail;
use crate::{
    flow::SHORT,
    query::{Protocol, ProtocolRange},
    wire::SendEnds,
};

/// The nominal rate of a copy between cold buffers.
const COPY_BYTES_PER_NS: usize = 10;
/// The nominal time to copy a MiB to or from a device's buffers: UCX's 7,000 MiB/s.
const STAGING_NS_PER_MIB: usize = 1_000_000_000 / 7000;
/// Bounds what one unexpected message can take from the budget.
const MAX_EAGER: usize = 512 << 10;
/// UCX 1.22 sends eagerly below these: where a rendezvous would copy (566 KiB on `posix`), where a
/// device would read, and on any lane for a send that asks for fast completion.
const UCX_EAGER_COPIED: usize = 600 << 10;
const UCX_EAGER_READ: usize = 64 << 10;
const UCX_EAGER_FAST: usize = 256 << 10;
/// The same for a buffer that a device cannot read: on `rc_verbs`, between 1.5 and 4 MB.
pub const UCX_EAGER_MOST: usize = 4 << 20;
/// Below this, tracking a zero-copy operation costs more than the copy that it saves.
const MIN_ZCOPY: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheme {
    #[default]
    Copy,
    Get,
    Put,
}

impl Scheme {
    /// What a rail needs for it.
    pub fn caps(self) -> Caps {
        match self {
            Self::Copy => Caps::all(),
            Self::Get => Caps::GET_ZCOPY,
            Self::Put => Caps::PUT_ZCOPY | Caps::PUT_THEN_AM | Caps::AM_BCOPY,
        }
    }
}

/// The first lengths that travel without a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Zcopy {
    /// In memory that stays registered, or needs no registration.
    pub lasting: usize,
    /// In memory that has to be registered for the purpose.
    pub fresh: usize,
}

/// Each size is the first at which its protocol is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Protocols {
    short_below: usize,
    /// A payload below this fits one frame, behind a word.
    pub frame_below: usize,
    pub eager_zcopy: usize,
    pub rendezvous: usize,
    /// The user has not set that threshold.
    pub is_automatic: bool,
    /// UCX would send eagerly below these: from one piece, and from any other buffer.
    buffered_below: usize,
    packed_buffered_below: usize,
    /// From here a rendezvous of memory that is not mapped uses `scheme`, and before it copies.
    pub direct: usize,
    pub scheme: Scheme,
    pub rendezvous_zcopy: Zcopy,
    pub rma_zcopy: Zcopy,
    /// A rendezvous puts, but the receiver could as well read any range with no cost to pin it. One
    /// with a GPU buffer does.
    pub lends_freely: bool,
    /// Both ends may map each other's GPU memory, if this end's settings have a say.
    pub has_ipc: bool,
    /// A look at the main lane shows at once whether the peer has hung up.
    pub shows_hang_ups: bool,
    /// A peer that has hung up can still be read from.
    pub reads_outlive_peer: bool,
    /// A frame that reaches a peer that has exited makes its kernel drop what it has yet to send.
    pub resets_on_answers: bool,
    /// The main lane's device may reach GPU memory.
    has_gpu_direct: bool,
}

impl Protocols {
    /// For `rails`, of which the first is the main lane, with these attributes.
    pub fn new(
        main: &IfaceAttr,
        md: MdAttr,
        rails: &[Rail],
        settings: &Settings,
        (cached, may_ipc): (bool, bool),
        same_host: bool,
    ) -> Self {
        // Each side either registers or copies, at the same time as the other. A copy goes in
        // frames, each of which is posted and then completes.
        let frames_per_mib = (1 << 20) / main.limits.am_bcopy.max(1);
        let copy_per_mib = STAGING_NS_PER_MIB + 2 * frames_per_mib * main.cost.overhead_ns as usize;
        let break_even = match copy_per_mib.checked_sub(md.register_ns_per_mib as usize) {
            _ if !md.pins => 0,
            Some(gain @ 1..) => ((md.register_ns as usize) << 20) / gain,
            _ => usize::MAX,
        };
        let or_set = |least| settings.zcopy_thresh.map_or(least, |size| size.0.max(1));
        let zcopy = or_set(MIN_ZCOPY);
        let rma_zcopy = Zcopy { lasting: zcopy, fresh: or_set(break_even.max(MIN_ZCOPY)) };

        // A rendezvous pays a round trip. It saves the copy out of the unexpected queue, which
        // half of all eager messages are taken to need.
        let round_trip_ns = 2 * (main.cost.latency_ns as usize + main.cost.overhead_ns as usize);
        let frame_below = main.limits.am_bcopy.saturating_sub(7);
        let by_cost = (2 * round_trip_ns * COPY_BYTES_PER_NS).max(frame_below);

        let offers = |rails: &[Rail], scheme: Scheme| {
            rails.iter().any(|rail| rail.direct.contains(scheme.caps()))
        };
        // The sender's processor serves a get, and nothing is pinned for it.
        let serves_gets = !md.pins && md.checks_keys;
        let scheme = match settings.rndv_scheme {
            RndvScheme::Get if offers(rails, Scheme::Get) => Scheme::Get,
            RndvScheme::Put if offers(rails, Scheme::Put) => Scheme::Put,
            RndvScheme::Copy => Scheme::Copy,
            // There a put saves half a round trip.
            _ if serves_gets && offers(&rails[..1], Scheme::Put) => Scheme::Put,
            _ if offers(&rails[..1], Scheme::Get) => Scheme::Get,
            _ => Scheme::Copy,
        };
        // One that copies too saves nothing on an expected message, and two frames overlap.
        let by_cost = if scheme == Scheme::Copy { by_cost.max(2 * frame_below) } else { by_cost };
        let forced = matches!(settings.rndv_scheme, RndvScheme::Get | RndvScheme::Put);
        let rendezvous_zcopy = match settings.zcopy_thresh {
            None if forced => Zcopy { lasting: 1, fresh: 1 },
            _ => rma_zcopy,
        };
        let eager_zcopy =
            !md.pins && main.caps.contains(Caps::AM_ZCOPY) && main.limits.am_zcopy > zcopy;
        let threshold = match same_host || main.medium <= Medium::Memory {
            true => settings.rndv_thresh.intra,
            false => settings.rndv_thresh.inter,
        };
        Self {
            short_below: main.limits.am_short + 1,
            frame_below,
            eager_zcopy: if eager_zcopy { zcopy.max(main.limits.am_short + 1) } else { usize::MAX },
            rendezvous: threshold.map_or(by_cost.clamp(SHORT + 1, MAX_EAGER), |it| it.0.max(1)),
            is_automatic: threshold.is_none(),
            buffered_below: match main.medium {
                Medium::Memory if offers(&rails[1..], Scheme::Get) => 0,
                Medium::Rdma if offers(rails, Scheme::Get) => UCX_EAGER_READ,
                _ => UCX_EAGER_COPIED,
            },
            packed_buffered_below: match main.medium {
                Medium::Rdma => UCX_EAGER_MOST,
                _ => UCX_EAGER_COPIED,
            },
            direct: match scheme {
                Scheme::Copy => usize::MAX,
                _ if cached => rendezvous_zcopy.lasting,
                _ => rendezvous_zcopy.fresh,
            },
            scheme,
            rendezvous_zcopy,
            rma_zcopy,
            lends_freely: scheme == Scheme::Put && serves_gets,
            has_ipc: may_ipc && settings.rndv_scheme != RndvScheme::Copy,
            shows_hang_ups: main.medium <= Medium::Memory,
            reads_outlive_peer: md.pins && !main.caps.contains(Caps::CONNECT_TO_EP),
            resets_on_answers: main.medium == Medium::Socket,
            has_gpu_direct: md.reaches_gpus
                && scheme != Scheme::Copy
                && offers(&rails[..1], Scheme::Get),
        }
    }

    /// Changes the thresholds to those of a payload in a GPU's own memory. A rendezvous that need
    /// not stage it spares two copies of several microseconds each. So it pays from the first length
    /// that UCX would not send eagerly, which for a tagged message that `is_exported` is any.
    /// `reaches` is false once the main lane's device has refused GPU memory.
    #[cold]
    pub fn suit_gpu(&mut self, is_exported: bool, reaches: bool) {
        self.has_gpu_direct &= reaches;
        if self.is_automatic && (self.has_ipc || self.has_gpu_direct) {
            self.rendezvous = if is_exported && self.has_ipc { 1 } else { SHORT + 1 };
            self.packed_buffered_below = if self.has_ipc { SHORT + 1 } else { UCX_EAGER_READ };
        }
    }

    pub fn gpu_ranges(mut self, reaches: bool) -> Vec<ProtocolRange> {
        self.suit_gpu(true, reaches);
        let protocol = match (self.has_ipc, self.has_gpu_direct) {
            (true, _) => Protocol::RendezvousIpc,
            (false, true) => Protocol::RendezvousGpuDirect,
            (false, false) => Protocol::RendezvousStaged,
        };
        let all = [(0, Protocol::EagerStaged), (self.rendezvous, protocol)];
        let all = all.into_iter().filter(|&(from, _)| from != usize::MAX);
        all.map(|(from, protocol)| ProtocolRange { from, protocol }).collect()
    }

    /// A contiguous payload below this is copied into one frame.
    pub fn single_below(&self) -> usize {
        self.frame_below.min(self.eager_zcopy).min(self.rendezvous)
    }

    /// Whether a program that runs on UCX may count on such a send to complete unreceived.
    pub fn is_buffered(&self, len: usize, ends: SendEnds, is_whole: bool) -> bool {
        let below = if is_whole { self.buffered_below } else { self.packed_buffered_below };
        self.is_automatic
            && match ends {
                SendEnds::WhenFree => len < below,
                SendEnds::Soon => len < below.max(UCX_EAGER_FAST),
                SendEnds::WhenMatched => false,
            }
    }

    fn pick(&self, len: usize) -> Protocol {
        match self.scheme {
            Scheme::Get if len >= self.rendezvous.max(self.direct) => Protocol::RendezvousGet,
            Scheme::Put if len >= self.rendezvous.max(self.direct) => Protocol::RendezvousPut,
            _ if len >= self.rendezvous => Protocol::RendezvousCopy,
            _ if len >= self.eager_zcopy => Protocol::EagerZeroCopy,
            _ if len >= self.frame_below => Protocol::Fragmented,
            _ if len >= self.short_below => Protocol::Eager,
            _ => Protocol::Short,
        }
    }

    pub fn ranges(&self) -> Vec<ProtocolRange> {
        let mut starts =
            [0, self.short_below, self.frame_below, self.eager_zcopy, self.rendezvous, self.direct];
        starts.sort_unstable();
        let starts = starts.into_iter().filter(|&from| from != usize::MAX);
        let mut ranges: Vec<_> =
            starts.map(|from| ProtocolRange { from, protocol: self.pick(from) }).collect();
        ranges.dedup_by_key(|range| range.protocol);
        ranges
    }
}
