//! Queue pairs and shared receive queues.
#![allow(unsafe_code)]

use std::{ffi::c_int, io, mem::MaybeUninit, ptr, sync::Arc};

use super::{Cq, Events, Hca, Object, cq, hca::check, library, sys};

/// Creates a queue pair with the first of `sizes` that the device takes as its inline limit. No
/// attribute reports that limit, and providers refuse more with any `errno` or with none.
pub(crate) fn with_most_inline(
    sizes: &[u32],
    mut create: impl FnMut(u32) -> io::Result<Qp>,
) -> io::Result<(u32, Qp)> {
    let found = sizes.iter().find_map(|&size| Some((size, create(size).ok()?)));
    found.map_or_else(|| Ok((0, create(0)?)), Ok)
}

/// A receive queue for many queue pairs, with one buffer to a request.
pub(crate) struct Srq {
    post: sys::PostRecv<sys::Srq>,
    shared: Arc<(Object<sys::Srq>, Arc<Hca>)>,
}

impl Srq {
    pub fn new(events: &Events, depth: u32) -> io::Result<Self> {
        let hca = &events.port.hca;
        let post = hca.op(|ops| ops.post_srq_recv)?;
        let attr = sys::SrqAttr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut init = sys::SrqInitAttr { srq_context: events.tag(), attr };
        nix::Error::clear();
        // SAFETY: the protection domain outlives the queue.
        let object = unsafe {
            Object::new((hca.verbs.ibv_create_srq)(hca.pd(), &mut init), hca.verbs.ibv_destroy_srq)
        }?;
        Ok(Self { post, shared: Arc::new((object, Arc::clone(hca))) })
    }

    /// Posts a list of receives, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// The list is well formed, and its buffers are the device's until they complete.
    #[inline(always)]
    pub unsafe fn post_recv(&self, list: *mut sys::RecvWr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { (self.post)(self.shared.0.as_ptr(), list, MaybeUninit::uninit().as_mut_ptr()) }
    }
}

/// A queue pair. Once it is dropped, the device touches none of its buffers.
pub(crate) struct Qp {
    object: Object<sys::Qp>,
    post_send: sys::PostSend,
    post_recv: sys::PostRecv<sys::Qp>,
    pub number: u32,
    /// The sizes that the device granted.
    pub cap: sys::QpCap,
    _srq: Option<Arc<(Object<sys::Srq>, Arc<Hca>)>>,
    _cq: Option<Arc<cq::Queue>>,
    hca: Arc<Hca>,
}

impl Qp {
    /// An RC or UD queue pair in the reset state. Sends and receives both complete on `cq`.
    pub fn new(
        events: &Events,
        kind: u32,
        cq: &Cq,
        srq: Option<&Srq>,
        cap: sys::QpCap,
    ) -> io::Result<Self> {
        let hca = &events.port.hca;
        let mut init = sys::QpInitAttr {
            qp_context: events.tag(),
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            srq: srq.map_or(ptr::null_mut(), |srq| srq.shared.0.as_ptr()),
            cap,
            qp_type: kind,
            // Otherwise mlx5 puts a short read's data into its completion, and the library copies
            // it from there, which faults on GPU memory.
            sq_sig_all: 0,
        };
        nix::Error::clear();
        // SAFETY: `adopt` keeps everything that `init` names alive.
        unsafe {
            let raw = (hca.verbs.ibv_create_qp)(hca.pd(), &mut init);
            Self::adopt(raw, hca, cq, srq, init.cap)
        }
    }

    /// An SRD queue pair in the reset state, whose [`extended`](Self::extended) form has the
    /// operations `send_ops` (`QP_EX_WITH_*`).
    pub fn new_srd(events: &Events, cq: &Cq, cap: sys::QpCap, send_ops: u32) -> io::Result<Self> {
        let (hca, efa) = (&events.port.hca, library::efa().map_err(io::Error::other)?);
        let mut init = sys::QpInitAttrEx {
            qp_context: events.tag(),
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            cap,
            qp_type: sys::QPT_DRIVER,
            comp_mask: sys::QP_INIT_ATTR_PD | sys::QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: hca.pd(),
            send_ops_flags: send_ops.into(),
            ..Default::default()
        };
        let driver_qp_type = sys::EFADV_QP_DRIVER_TYPE_SRD;
        let mut srd = sys::EfadvQpInitAttr { driver_qp_type, ..Default::default() };
        // SAFETY: `adopt` keeps everything that `init` names alive.
        unsafe {
            let size = size_of::<sys::EfadvQpInitAttr>() as u32;
            let raw = (efa.efadv_create_qp_ex)(hca.context(), &mut init, &mut srd, size);
            Self::adopt(raw, hca, cq, None, init.cap)
        }
    }

    /// # Safety
    /// `raw` is null or a new queue pair, made from the other arguments.
    unsafe fn adopt(
        raw: *mut sys::Qp,
        hca: &Arc<Hca>,
        cq: &Cq,
        srq: Option<&Srq>,
        cap: sys::QpCap,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let (object, number) =
            unsafe { (Object::new(raw, hca.verbs.ibv_destroy_qp)?, (*raw).qp_num) };
        Ok(Self {
            object,
            post_send: hca.op(|ops| ops.post_send)?,
            post_recv: hca.op(|ops| ops.post_recv)?,
            number,
            cap,
            _srq: srq.map(|srq| Arc::clone(&srq.shared)),
            _cq: cq.queue.clone(),
            hca: Arc::clone(hca),
        })
    }

    /// The form through which the `wr_*` builders post, if it was made with one.
    pub fn extended(&self) -> Option<ptr::NonNull<sys::QpEx>> {
        // SAFETY: the queue pair is alive.
        ptr::NonNull::new(unsafe { self.hca.verbs.ibv_qp_to_qp_ex?(self.object.as_ptr()) })
    }

    /// Moves to `state`, setting the attributes in `mask` too.
    pub fn modify(&self, state: u32, mut attr: sys::QpAttr, mask: u32) -> io::Result<()> {
        attr.qp_state = state;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe {
            (self.hca.verbs.ibv_modify_qp)(self.object.as_ptr(), &mut attr, mask | sys::QP_STATE)
        })
    }

    /// Posts a list of sends, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// The list is well formed. Buffers that are not inline, and address handles, are the
    /// device's until they complete.
    #[inline(always)]
    pub unsafe fn post_send(&self, list: *mut sys::SendWr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { (self.post_send)(self.object.as_ptr(), list, MaybeUninit::uninit().as_mut_ptr()) }
    }

    /// Posts a list of receives, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// The list is well formed, and its buffers are the device's until they complete.
    #[inline(always)]
    pub unsafe fn post_recv(&self, list: *mut sys::RecvWr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { (self.post_recv)(self.object.as_ptr(), list, MaybeUninit::uninit().as_mut_ptr()) }
    }
}
