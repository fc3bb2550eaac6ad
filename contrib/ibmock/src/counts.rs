//! What this process has asked of each device, for tests and measurements to read by name.

use crate::abi::Handle;
use crate::nic::Nic;
use crate::process::{self, Process};
use std::collections::HashSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! events {
    ($($event:ident $name:literal)*) => {
        /// Something that is counted: a verbs call, whether or not it succeeds, or an effect of one.
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[expect(clippy::enum_variant_names, reason = "they are the names of the verbs")]
        pub enum Event { $($event),* }

        const NAMES: &[&str] = &[$($name),*];
    };
}

events! {
    OpenDevice "open_device" CloseDevice "close_device" QueryDevice "query_device" QueryPort "query_port"
    AllocPd "alloc_pd" DeallocPd "dealloc_pd" RegMr "reg_mr" RegDmabufMr "reg_dmabuf_mr" DeregMr "dereg_mr"
    CreateAh "create_ah" DestroyAh "destroy_ah"
    CreateCompChannel "create_comp_channel" DestroyCompChannel "destroy_comp_channel"
    CreateCq "create_cq" DestroyCq "destroy_cq" PollCq "poll_cq" ReqNotifyCq "req_notify_cq"
    GetCqEvent "get_cq_event" AckCqEvents "ack_cq_events"
    CreateQp "create_qp" ModifyQp "modify_qp" QueryQp "query_qp" DestroyQp "destroy_qp"
    CreateSrq "create_srq" ModifySrq "modify_srq" QuerySrq "query_srq" DestroySrq "destroy_srq"
    PostSend "post_send" WrComplete "wr_complete" PostRecv "post_recv" PostSrqRecv "post_srq_recv"
    EmptyPoll "empty_polls" WorkRequest "work_requests" ByteSent "bytes_sent" Refusal "refusals"
    RelaxedMr "relaxed_registrations"
}

/// A column for each device, and the last for calls whose object is unknown.
const COLUMNS: usize = u8::MAX as usize + 2;

static COUNTS: [[AtomicU64; COLUMNS]; NAMES.len()] =
    [const { [const { AtomicU64::new(0) }; COLUMNS] }; NAMES.len()];

/// Counts a call on `object`. The caller must not hold the lock.
pub fn note(event: Event, object: Handle) {
    let device = match &*process::lock() {
        Process::Running(nic, _) => device_of(nic, object),
        Process::Idle(settings) => settings.index_of(object),
        Process::Unconfigured => None,
    };
    COUNTS[event as usize][device.map_or(COLUMNS - 1, usize::from)].fetch_add(1, Relaxed);
}

pub fn add(event: Event, device: u8, amount: u64) {
    COUNTS[event as usize][usize::from(device)].fetch_add(amount, Relaxed);
}

/// A forked child starts from nothing.
pub fn clear() {
    COUNTS
        .iter()
        .flatten()
        .filter(|count| count.load(Relaxed) != 0)
        .for_each(|count| count.store(0, Relaxed));
}

/// The device that an object of any kind belongs to.
pub fn device_of(nic: &Nic, object: Handle) -> Option<u8> {
    let adapter = &nic.adapter;
    let of_context = |context| adapter.contexts.get(&context).map(|context| context.device);
    let of_pd = |pd| adapter.pds.get(&pd).map(|pd| pd.device);
    (adapter.cqs.get(&object).and_then(|cq| of_context(cq.context)))
        .or_else(|| nic.qps.get(&object).map(|qp| qp.device))
        .or_else(|| of_context(adapter.srqs.get(&object)?.context))
        .or_else(|| of_pd(object))
        .or_else(|| of_pd(adapter.memory.pd_of(object)?))
        .or_else(|| of_pd(adapter.ahs.get(&object)?.pd))
        .or_else(|| of_context(object))
        .or_else(|| of_context(adapter.channels.get(&object)?.context))
        .or_else(|| adapter.settings.index_of(object))
}

/// Whether an object is on the devices that were asked about.
type Filter<'a> = &'a dyn Fn(&Handle) -> bool;

/// The value of `NAME`, or of `NAME/DEVICE`.
pub fn read(query: &str) -> Result<u64, String> {
    let mut process = process::lock();
    let (name, only) = match query.split_once('/') {
        Some((name, device)) => (name, Some(device_named(&mut process, device)?)),
        None => (query, None),
    };
    let total = |row: usize| match only {
        Some(device) => COUNTS[row][usize::from(device)].load(Relaxed),
        None => COUNTS[row].iter().map(|count| count.load(Relaxed)).sum(),
    };
    let nic = process.nic().map(|nic| &*nic);
    let held = |count: &dyn Fn(&Nic, Filter<'_>) -> u64| {
        nic.map_or(0, |nic| count(nic, &|&object| only.is_none() || device_of(nic, object) == only))
    };
    Ok(match name {
        "doorbells" => total(Event::PostSend as usize) + total(Event::WrComplete as usize),
        "calls" => (0..Event::EmptyPoll as usize).map(total).sum(),
        "queue_pairs" => held(&|nic, wanted| nic.qps.keys().filter(|qp| wanted(qp)).count() as u64),
        "address_handles" => held(&|nic, wanted| nic.adapter.ahs.keys().filter(|ah| wanted(ah)).count() as u64),
        "gpu_registrations" => held(&|nic, wanted| nic.adapter.memory.handles_on_gpu().filter(wanted).count() as u64),
        "flows" => held(&|nic, wanted| {
            // The UDP source port of RoCE v2, as `ibv_flow_label_to_udp_sport` folds it.
            let labels = nic.qps.iter().filter(|(qp, _)| wanted(qp)).map(|(_, qp)| qp.attr.ah_attr.grh.flow_label);
            labels.map(|label| (label ^ (label >> 14)) & 0x3fff).collect::<HashSet<_>>().len() as u64
        }),
        "traffic_class" => nic.map_or(0, |nic| {
            let classes = nic.adapter.traffic_classes;
            only.map_or(classes.into_iter().max(), |device| Some(classes[usize::from(device)])).unwrap_or(0).into()
        }),
        "pinned_bytes" => held(&|nic, wanted| {
            nic.adapter.pinned.iter().filter(|(object, _)| wanted(object)).map(|(_, bytes)| bytes).sum()
        }),
        _ => total(NAMES.iter().position(|&known| known == name).ok_or_else(|| {
            format!(
                "nothing is called {name:?}; choose from {}, doorbells, calls, queue_pairs, address_handles, pinned_bytes, gpu_registrations, flows, traffic_class",
                NAMES.join(", ")
            )
        })?),
    })
}

fn device_named(process: &mut Process, name: &str) -> Result<u8, String> {
    let settings = process.settings().map_err(|_| "the mock's settings are bad")?;
    let found = settings.devices.iter_mut().position(|device| {
        device.with(|device| {
            CStr::from_bytes_until_nul(&device.name)
                .is_ok_and(|own| own.to_bytes() == name.as_bytes())
        })
    });
    found.map(|index| index as u8).ok_or_else(|| format!("no device is called {name:?}"))
}
