//! Listing, opening and querying devices.

use super::{Out, call, code, cq, minus_one, object, post, qp};
use crate::abi::codes::gid_type;
use crate::abi::{DeviceAttr, Gid, GidEntry, Handle, IbvDevice, PortAttr, Public, VerbsContext};
use crate::adapter::{Context, unknown};
use crate::address::guid;
use crate::counts::{Event, note};
use crate::events::EventQueue;
use crate::nic::Nic;
use crate::process::{self, with_nic};
use crate::profile::MAX_DEVICES;
use crate::qp::{Qp, Srq};
use crate::report::misuse;
use crate::settings::put;
use nix::errno::Errno;
use std::mem::offset_of;
use zerocopy::{FromZeros, IntoBytes};

type DeviceList = [Handle; MAX_DEVICES as usize + 1];

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_list(count: Option<Out<i32>>) -> Option<Box<DeviceList>> {
    let list = process::lock().settings().map(|settings| {
        Box::new(std::array::from_fn(|index| {
            settings.devices.get(index).map(Public::handle).unwrap_or_default()
        }))
    });
    if let Some(count) = count {
        count.write(
            list.iter().flat_map(|list| list.iter()).filter_map(|device| device.non_null()).count()
                as i32,
        );
    }
    list.inspect_err(|error| error.set()).ok()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_free_device_list(_list: Option<Box<DeviceList>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(device: &IbvDevice) -> *const u8 {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_index(device: Handle) -> i32 {
    process::lock().settings().and_then(|settings| settings.device(device)).map_or(-1, i32::from)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_guid(device: Handle) -> u64 {
    u8::try_from(ibv_get_device_index(device)).map_or(0, guid)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: Handle) -> Handle {
    note(Event::OpenDevice, device);
    object(open(device))
}

fn open(handle: Handle) -> Result<Handle, Errno> {
    let mut process = process::lock();
    let settings = process.settings()?;
    let device = settings.device(handle)?;
    if settings.faults(device).open_denied {
        return Err(Errno::EACCES);
    }
    if settings.faults(device).fatal {
        return Err(Errno::EIO);
    }
    let (events, qp_ex) = (EventQueue::new()?, settings.profile.qp_ex);
    let public = Public::new(|verbs: &mut VerbsContext| {
        verbs.sz = size_of::<VerbsContext>();
        verbs.query_port = query_port as *const () as usize;
        if qp_ex {
            verbs.create_qp_ex = qp::create_qp_ex as *const () as usize;
        }
        let context = &mut verbs.context;
        context.poll_cq = cq::poll_cq as *const () as usize;
        context.req_notify_cq = cq::req_notify_cq as *const () as usize;
        context.post_send = post::post_send as *const () as usize;
        context.post_recv = post::post_recv::<Qp> as *const () as usize;
        context.post_srq_recv = post::post_recv::<Srq> as *const () as usize;
        (context.device, context.cmd_fd, context.async_fd) = (handle, -1, events.fd());
        (context.num_comp_vectors, context.abi_compat) = (1, usize::MAX);
    });
    let context = Handle(public.handle().0 + offset_of!(VerbsContext, context));
    process
        .start()?
        .adapter
        .contexts
        .insert(context, Context { _public: public, device, events, is_dead: false });
    Ok(context)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_close_device(context: Handle) -> i32 {
    note(Event::CloseDevice, context);
    let mut process = process::lock();
    let Some(nic) = process.nic().filter(|nic| nic.adapter.contexts.contains_key(&context)) else {
        return minus_one(Err(unknown("context", context)));
    };
    release_leftovers(nic, context);
    nic.adapter.contexts.remove(&context);
    if nic.adapter.contexts.is_empty() {
        process::stop(process);
    }
    0
}

/// The kernel would destroy what a context still holds, and the library would leak its part.
fn release_leftovers(nic: &mut Nic, context: Handle) {
    let qps: Vec<_> =
        nic.qps.iter().filter(|(_, qp)| qp.context == context).map(|(&handle, _)| handle).collect();
    qps.iter().for_each(|&qp| _ = nic.destroy_qp(qp));
    let adapter = &mut nic.adapter;
    let pds: Vec<_> = adapter
        .pds
        .extract_if(.., |_, pd| pd.context == context)
        .map(|(handle, _)| handle)
        .collect();
    let cqs: Vec<_> = adapter
        .cqs
        .extract_if(.., |_, cq| cq.context == context)
        .map(|(handle, _)| handle)
        .collect();
    let srqs: Vec<_> = adapter
        .srqs
        .extract_if(.., |_, srq| srq.context == context)
        .map(|(handle, _)| handle)
        .collect();
    let mrs: Vec<_> = pds.iter().flat_map(|&pd| adapter.memory.handles_in(pd)).collect();
    let ahs = adapter.ahs.extract_if(.., |_, ah| pds.contains(&ah.pd)).count();
    let channels = adapter.channels.extract_if(.., |_, channel| channel.context == context).count();
    for &handle in mrs.iter().chain(&cqs).chain(&srqs) {
        adapter.memory.deregister(handle);
        adapter.forget(handle);
    }
    let [qps, pds, cqs, srqs, mrs] = [qps, pds, cqs, srqs, mrs].map(|handles| handles.len());
    if pds + cqs + channels != 0 {
        misuse!(
            "ibv_close_device leaks {pds} PDs, {mrs} MRs, {ahs} AHs, {qps} QPs, {srqs} SRQs, {cqs} CQs and {channels} channels"
        );
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(context: Handle, out: Out<DeviceAttr>) -> i32 {
    note(Event::QueryDevice, context);
    call(|nic| {
        let (device, profile) = (nic.adapter.device_of(context)?, nic.adapter.profile());
        let attr = out.write(DeviceAttr::new_zeroed());
        put(&mut attr.fw_ver, profile.firmware);
        (attr.node_guid, attr.sys_image_guid) = (guid(device), guid(device));
        (attr.vendor_id, attr.vendor_part_id) = (profile.vendor, profile.part);
        (attr.max_mr_size, attr.page_size_cap) = (profile.max_mr_size, !0xfff);
        (attr.max_qp, attr.max_qp_wr) = (profile.max_qp, profile.max_send_wr);
        (attr.max_cq, attr.max_cqe) = (profile.max_cq, profile.max_cqe);
        (attr.max_mr, attr.max_pd, attr.max_ah) = (profile.max_mr, profile.max_pd, profile.max_ah);
        attr.max_sge = profile.max_send_sge;
        attr.max_sge_rd = if profile.is_efa() { 1 } else { profile.max_send_sge };
        attr.max_qp_rd_atom = profile.max_rd_atomic.into();
        attr.max_qp_init_rd_atom = attr.max_qp_rd_atom;
        attr.max_res_rd_atom = attr.max_qp_rd_atom * profile.max_qp;
        attr.atomic_cap = profile.atomic_cap;
        if !profile.is_efa() {
            // PORT_ACTIVE_EVENT, SYS_IMAGE_GUID and RC_RNR_NAK_GEN.
            attr.device_cap_flags = 7 << 10;
        }
        if profile.srq {
            (attr.max_srq, attr.max_srq_wr, attr.max_srq_sge) =
                (profile.max_qp, profile.max_srq_wr(), profile.max_recv_sge);
        }
        (attr.max_pkeys, attr.phys_port_cnt) = (1, 1);
        Ok(())
    })
}

fn device_with_port(nic: &mut Nic, context: Handle, port: u32) -> Result<u8, Errno> {
    nic.adapter.device_of(context).and_then(
        |device| {
            if port == 1 { Ok(device) } else { Err(Errno::EINVAL) }
        },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(context: Handle, port: u8, out: *mut PortAttr) -> i32 {
    // SAFETY: the C caller has room for the legacy form.
    unsafe { query_port(context, port, out, offset_of!(PortAttr, port_cap_flags2)) }
}

pub unsafe extern "C" fn query_port(
    context: Handle,
    port: u8,
    out: *mut PortAttr,
    room: usize,
) -> i32 {
    note(Event::QueryPort, context);
    call(|nic| {
        let device = device_with_port(nic, context, port.into())?;
        let attr = nic.adapter.settings.port_attr(nic.adapter.fabric.node, device);
        // SAFETY: the C caller has `room` bytes.
        unsafe { super::answer(attr.as_bytes(), 0, out.cast(), room as u32) }
    })
}

/// A slot of the GID table; `None` if it is empty.
fn gid_at(context: Handle, port: u32, index: u32) -> Result<Option<GidEntry>, Errno> {
    with_nic(|nic| {
        let device = device_with_port(nic, context, port)?;
        if index >= nic.adapter.profile().gid_table_len {
            return Err(Errno::EINVAL);
        }
        Ok(nic.adapter.gids(device).into_iter().find(|entry| entry.gid_index == index))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid(context: Handle, port: u8, index: u32, out: Out<Gid>) -> i32 {
    minus_one(
        gid_at(context, port.into(), index)
            .map(|entry| _ = out.write(entry.map(|entry| entry.gid).unwrap_or_default())),
    )
}

/// Private to rdma-core, for `ibv_devinfo`: 1 means RoCE v2.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid_type(context: Handle, port: u8, index: u32, out: Out<u32>) -> i32 {
    let is_v2 = |entry: GidEntry| entry.gid_type == gid_type::ROCE_V2;
    minus_one(
        gid_at(context, port.into(), index)
            .map(|entry| _ = out.write(entry.is_some_and(is_v2).into())),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn _ibv_query_gid_ex(
    context: Handle,
    port: u32,
    index: u32,
    out: Out<GidEntry>,
    flags: u32,
    entry_size: usize,
) -> i32 {
    if flags != 0 || entry_size < size_of::<GidEntry>() {
        return code(Err(Errno::EINVAL));
    }
    code(
        gid_at(context, port, index)
            .and_then(|entry| entry.ok_or(Errno::ENODATA))
            .map(|entry| _ = out.write(entry)),
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: Handle,
    out: *mut GidEntry,
    room: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    match with_nic(|nic| nic.adapter.device_of(context).map(|device| nic.adapter.gids(device))) {
        Ok(gids) if flags == 0 && entry_size >= size_of::<GidEntry>() && gids.len() <= room => {
            for (index, &entry) in gids.iter().enumerate() {
                // SAFETY: the caller has `room` entries of `entry_size` bytes.
                unsafe { out.byte_add(index * entry_size).write(entry) };
            }
            gids.len() as isize
        }
        _ => -(Errno::EINVAL as isize),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_pkey(context: Handle, port: u8, index: u32, out: Out<u16>) -> i32 {
    out.write(0xffff);
    minus_one(with_nic(|nic| device_with_port(nic, context, port.into())).and(if index == 0 {
        Ok(())
    } else {
        Err(Errno::EINVAL)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> i32 {
    code(process::lock().settings().and_then(|settings| {
        if settings.profile.needs_fork_init && settings.has_registered && !settings.fork_prepared {
            return Err(Errno::EINVAL);
        }
        settings.fork_prepared = true;
        Ok(())
    }))
}

/// Disabled, enabled or unneeded.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> i32 {
    process::lock().settings().map_or(0, |settings| {
        if settings.profile.needs_fork_init { settings.fork_prepared.into() } else { 2 }
    })
}
