//! Protection domains, and the memory regions and address handles in them.

use super::{call, create};
use crate::abi::codes::{access, efa_cap};
use crate::abi::{AhAttr, Handle, IbvAh, IbvPd, Public};
use crate::adapter::{Adapter, Ah, Known, Pd, lookup, unknown};
use crate::counts::{self, Event, note};
use crate::faults::Faults;
use crate::gpu::DmaBuf;
use crate::memory::{Pages, pinned_size};
use crate::model;
use crate::report::{misuse, refuse};
use crate::witness::page_size;
use nix::errno::Errno;

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: Handle) -> Handle {
    note(Event::AllocPd, context);
    create(|nic| {
        let device = nic.adapter.device_of(context)?;
        let on_device = nic.adapter.pds.values().filter(|pd| pd.device == device);
        if on_device.count() >= nic.adapter.profile().max_pd as usize {
            return Err(Errno::ENOMEM);
        }
        let public = Public::new(|pd: &mut IbvPd| pd.context = context);
        let handle = public.handle();
        nic.adapter.pds.insert(
            handle,
            Pd { _public: public, context, device, known: Default::default(), last_ah_number: 0 },
        );
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dealloc_pd(pd: Handle) -> i32 {
    note(Event::DeallocPd, pd);
    call(|nic| {
        let adapter = &mut nic.adapter;
        let ahs: u32 = lookup(&mut adapter.pds, "PD", pd)?.handles();
        let mrs = adapter.memory.handles_in(pd).len();
        let qps = nic.qps.values().filter(|qp| qp.pd == pd).count();
        let srqs = adapter.srqs.values().filter(|srq| srq.queue.pd == pd).count();
        if ahs as usize + mrs + qps + srqs != 0 {
            return Err(refuse!(
                EBUSY,
                "ibv_dealloc_pd of a PD that still has {mrs} MRs, {ahs} AHs, {qps} QPs and {srqs} SRQs"
            ));
        }
        adapter.pds.remove(&pd);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr(pd: Handle, addr: usize, length: usize, flags: u32) -> Handle {
    ibv_reg_mr_iova2(pd, addr, length, addr as u64, flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova(
    pd: Handle,
    addr: usize,
    length: usize,
    iova: u64,
    flags: u32,
) -> Handle {
    ibv_reg_mr_iova2(pd, addr, length, iova, flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova2(
    pd: Handle,
    addr: usize,
    length: usize,
    iova: u64,
    flags: u32,
) -> Handle {
    note(Event::RegMr, pd);
    create(|nic| {
        register(&mut nic.adapter, pd, (addr, length, iova), flags, false, |faults| {
            Pages::at(addr, length, flags, faults.peermem)
        })
    })
}

/// As in rdma-core, the region's `addr` is the offset.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_dmabuf_mr(
    pd: Handle,
    offset: u64,
    length: usize,
    iova: u64,
    fd: i32,
    flags: u32,
) -> Handle {
    note(Event::RegDmabufMr, pd);
    create(|nic| {
        register(&mut nic.adapter, pd, (offset as usize, length, iova), flags, true, |faults| {
            if !faults.dmabuf {
                return Err(Errno::EOPNOTSUPP);
            }
            if !(offset ^ iova).is_multiple_of(page_size() as u64) {
                return Err(Errno::EINVAL);
            }
            Ok(Pages::Gpu(DmaBuf::attach(fd)?, offset as usize))
        })
    })
}

fn register(
    adapter: &mut Adapter,
    pd: Handle,
    (addr, length, iova): (usize, usize, u64),
    flags: u32,
    is_dma_buf: bool,
    find: impl FnOnce(&Faults) -> Result<Pages, Errno>,
) -> Result<Handle, Errno> {
    let ((context, device), profile) = (adapter.owner_of(pd)?, adapter.profile());
    if flags & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0
        && flags & access::LOCAL_WRITE == 0
    {
        return Err(refuse!(
            EINVAL,
            "ibv_reg_mr asks for remote write or atomic access without IBV_ACCESS_LOCAL_WRITE"
        ));
    }
    let given = |cap, flag| {
        if !profile.is_efa() || profile.has(cap) { flag } else { 0 }
    };
    let remote = given(efa_cap::RDMA_READ, access::REMOTE_READ)
        | given(efa_cap::RDMA_WRITE, access::REMOTE_WRITE)
        | if profile.is_efa() { 0 } else { access::REMOTE_ATOMIC };
    if flags & !(access::LOCAL_WRITE | access::HUGETLB | access::OPTIONAL | remote) != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    if length as u64 > profile.max_mr_size {
        return Err(Errno::EINVAL);
    }
    adapter.settings.has_registered = true;
    model::charge(&mut adapter.model, |costs| costs.register(addr, length));
    counts::add(Event::RelaxedMr, device, (flags & access::RELAXED_ORDERING != 0).into());
    let pages = find(adapter.settings.faults(device))?;
    // A dma-buf is pinned by its exporter.
    let locked = if is_dma_buf { 0 } else { pinned_size(addr, length) };
    adapter.pinning(device, locked, |adapter| {
        adapter.memory.register((context, pd), pages, addr, length, iova, flags)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dereg_mr(mr: Handle) -> i32 {
    note(Event::DeregMr, mr);
    call(|nic| {
        let (addr, length) = nic.adapter.memory.deregister(mr).ok_or_else(|| unknown("MR", mr))?;
        model::charge(&mut nic.adapter.model, |costs| costs.deregister(addr, length));
        nic.adapter.unpin(mr);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_ah(pd: Handle, attr: &AhAttr) -> Handle {
    note(Event::CreateAh, pd);
    create(|nic| {
        let adapter = &mut nic.adapter;
        let ((context, device), profile) = (adapter.owner_of(pd)?, adapter.profile());
        let route = adapter.route(device, attr)?;
        // On EFA, handles for one GID in one domain share an entry of the device's table.
        let entries = |pd: &Pd| {
            if profile.is_efa() { pd.known.len() as u32 } else { pd.handles() }
        };
        let used: u32 = adapter.pds.values().filter(|pd| pd.device == device).map(entries).sum();
        let Pd { known, last_ah_number, .. } = lookup(&mut adapter.pds, "PD", pd)?;
        let shares = profile.is_efa() && known.contains_key(&route.to);
        if shares && adapter.settings.faults(device).unique_ah {
            return Err(Errno::EINVAL);
        }
        if used >= profile.max_ah && !shares {
            return Err(Errno::ENOMEM);
        }
        let entry = known.entry(route.to).or_insert_with(|| {
            // The last number stands for an unknown sender.
            *last_ah_number = (*last_ah_number + 1) % u16::MAX;
            Known { handles: 0, number: *last_ah_number }
        });
        entry.handles += 1;
        let public = Public::new(|ah: &mut IbvAh| (ah.context, ah.pd) = (context, pd));
        let handle = public.handle();
        adapter.ahs.insert(handle, Ah { _public: public, pd, route });
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_ah(handle: Handle) -> i32 {
    note(Event::DestroyAh, handle);
    call(|nic| {
        let ah = nic.adapter.ahs.remove(&handle).ok_or_else(|| unknown("AH", handle))?;
        for qp in nic.qps.values_mut() {
            if qp.lose_ah(&mut nic.adapter, handle) {
                misuse!("ibv_destroy_ah while a send on QP {:#x} still uses the AH", qp.number);
            }
        }
        let known = &mut lookup(&mut nic.adapter.pds, "PD", ah.pd)?.known;
        if let Some(entry @ Known { handles: 2.., .. }) = known.remove(&ah.route.to) {
            known.insert(ah.route.to, Known { handles: entry.handles - 1, ..entry });
        }
        Ok(())
    })
}
