//! The receiving half of a QP: judging each request, carrying it out, and answering.

use super::Qp;
use super::receive::Receive;
use crate::abi::Wc;
use crate::abi::codes::{access, event, state, wc, wc_flag};
use crate::adapter::Adapter;
use crate::address::{self, Form, GRH_LEN, Port};
use crate::cq::Failure;
use crate::fabric::Token;
use crate::memory::{Span, total_length};
use crate::profile::{Link, mtu_bytes};
use crate::report::misuse;
use crate::wire::{Header, Op, Transport, Verdict};
use zerocopy::IntoBytes;

/// Where an RC QP stands in its peer's stream.
#[derive(Default)]
pub struct Inbound {
    messages: u32,
    offset: u32,
    established: bool,
    /// The receive that a send of several fragments is filling.
    pub claimed: Option<Receive>,
}

/// What an accepted request returns.
#[derive(Clone, Copy)]
pub(super) enum Reply {
    /// It has been held back.
    Later,
    Nothing,
    Bytes(Span),
    Word(u64),
}

pub fn respond(
    qp: Option<&mut Qp>,
    adapter: &mut Adapter,
    token: Token,
    mut header: Header,
    payload: &[u8],
) {
    let result = match qp {
        Some(qp) if adapter.is_dead(qp.context) => Err(Verdict::Silence),
        qp if !arrives(adapter, &header) => {
            qp.into_iter().for_each(|qp| qp.release(adapter));
            Err(Verdict::Silence)
        }
        Some(qp) if qp.transport == header.transport && qp.state() != state::ERR => {
            header.rnr_timer = qp.attr.min_rnr_timer;
            if qp.transport == Transport::Rc {
                return qp.respond_in_order(adapter, token, header, payload);
            }
            qp.accept_datagram(adapter, &header, payload)
        }
        _ => Err(Verdict::Gone),
    };
    if let Some(connection) = adapter.fabric.connection(token) {
        answer(&mut connection.output, header, result);
    }
}

/// Appends the answer to a request, if it gets one.
pub(super) fn answer(output: &mut Vec<u8>, mut header: Header, result: Result<Reply, Verdict>) {
    if header.transport == Transport::Ud
        || (result.is_ok() && !header.is_last() && header.op != Op::Read)
    {
        return;
    }
    header.verdict = *result.as_ref().err().unwrap_or(&Verdict::Accepted);
    let reply = result.unwrap_or(Reply::Nothing);
    header.payload = if matches!(reply, Reply::Nothing) { 0 } else { header.len };
    output.extend_from_slice(header.as_bytes());
    match reply {
        Reply::Nothing | Reply::Later => {}
        Reply::Bytes(span) => span.append_to(output),
        Reply::Word(word) => output.extend_from_slice(&word.to_ne_bytes()),
    }
}

/// Whether the network and the port let a request through.
fn arrives(adapter: &Adapter, header: &Header) -> bool {
    let (settings, device) = (&adapter.settings, header.dst_device);
    let packet = match header.transport {
        Transport::Rc if header.op.fetches() => 0,
        Transport::Rc => header.total.min(mtu_bytes(u32::from(header.mtu).min(5))),
        Transport::Ud => header.total,
        Transport::Srd => 0,
    };
    settings.faults(device).passes(header.transport)
        && header.island == settings.island(device)
        && packet <= mtu_bytes(settings.mtu(device))
}

impl Qp {
    /// Hands a request to `execute` if it is the next in its stream, and allowed.
    pub(super) fn accept_in_order(
        &mut self,
        adapter: &mut Adapter,
        header: &Header,
        execute: impl FnOnce(&mut Self, &mut Adapter) -> Result<Reply, Verdict>,
    ) -> Result<Reply, Verdict> {
        let expected = self.attr.rq_psn.wrapping_add(self.inbound.messages);
        if self.state() < state::RTR
            || (header.source(), header.src_qpn) != (self.route.to, self.attr.dest_qp_num)
            || (header.ticket ^ expected) & 0xff_ffff != 0
            || (header.offset != 0 && header.offset != self.inbound.offset)
        {
            return Err(Verdict::Silence);
        }
        if !std::mem::replace(&mut self.inbound.established, true) && self.state() == state::RTR {
            self.raise(adapter, event::COMM_EST);
        }
        let mtus = [self.attr.path_mtu, u32::from(header.mtu).min(5)].map(mtu_bytes);
        let result = if (mtus[0] != mtus[1] && header.total > mtus[0].min(mtus[1]))
            || (header.op.fetches() && self.attr.max_dest_rd_atomic == 0)
            || self.attr.qp_access_flags & rights(header.op) != rights(header.op)
        {
            Err(Verdict::BadRequest)
        } else {
            execute(self, adapter)
        };
        self.inbound.offset = 0;
        match result {
            Ok(_) if header.is_last() => {
                self.inbound.messages = self.inbound.messages.wrapping_add(1)
            }
            Ok(_) => self.inbound.offset = header.offset + header.len,
            // A failed receive has told the owner already.
            Err(_) if self.state() == state::ERR => {}
            Err(Verdict::NotReady) => {}
            Err(verdict) => self.break_off(adapter, verdict),
        }
        result
    }

    /// Fails the QP over a peer's request.
    pub(super) fn break_off(&mut self, adapter: &mut Adapter, verdict: Verdict) {
        let access = verdict == Verdict::BadAccess;
        self.raise(adapter, if access { event::QP_ACCESS_ERR } else { event::QP_REQ_ERR });
        adapter.atomics.clear();
        self.fail(adapter);
    }

    fn accept_datagram(
        &mut self,
        adapter: &mut Adapter,
        header: &Header,
        payload: &[u8],
    ) -> Result<Reply, Verdict> {
        if self.state() < state::RTR || header.ticket != self.attr.qkey {
            return Err(Verdict::Gone);
        }
        if header.op != Op::Send && self.ah_number(adapter, header).is_none() {
            return Err(Verdict::Unable);
        }
        self.execute(adapter, header, payload)
    }

    /// The number of the address handle that this QP's protection domain has for the sender.
    fn ah_number(&self, adapter: &Adapter, header: &Header) -> Option<u16> {
        Some(adapter.pds.get(&self.pd)?.known.get(&header.source())?.number)
    }

    pub(super) fn execute(
        &mut self,
        adapter: &mut Adapter,
        header: &Header,
        payload: &[u8],
    ) -> Result<Reply, Verdict> {
        if header.op == Op::Send {
            return self.place(adapter, header, payload).map(|()| Reply::Nothing);
        }
        if header.op.is_atomic() && (!header.remote_addr.is_multiple_of(8) || header.len != 8) {
            return Err(Verdict::BadRequest);
        }
        // RC does not look at the key of an empty transfer.
        if header.total != 0 || self.transport != Transport::Rc {
            let whole = adapter.memory.remote(
                self.pd,
                header.rkey,
                header.remote_addr,
                header.total,
                rights(header.op),
            );
            let span =
                whole.ok_or(Verdict::BadAccess)?.part(header.offset as usize, header.len as usize);
            let old = match header.op {
                Op::Read => return Ok(Reply::Bytes(span)),
                Op::FetchAdd | Op::CompareSwap => adapter.atomics.finish(self.device, span, header),
                Op::Write | Op::Send => {
                    adapter.atomics.forget(self.device, span);
                    return self
                        .write(adapter, header, || span.part(0, payload.len()).fill(payload));
                }
            };
            return old.map(Reply::Word).ok_or(Verdict::BadRequest);
        }
        self.write(adapter, header, || {})
    }

    fn write(
        &mut self,
        adapter: &mut Adapter,
        header: &Header,
        store: impl FnOnce(),
    ) -> Result<Reply, Verdict> {
        let receive =
            (header.has_imm && header.is_last()).then(|| self.claim(adapter)).transpose()?;
        store();
        if let Some(receive) = receive {
            self.announce(adapter, &receive, header, header.total);
        }
        Ok(Reply::Nothing)
    }

    fn claim(&mut self, adapter: &mut Adapter) -> Result<Receive, Verdict> {
        if let Some(receive) = self.inbound.claimed.take() {
            return Ok(receive);
        }
        if self.transport != Transport::Ud
            && self.receive_dice.chance(adapter.settings.faults(self.device).rnr)
        {
            return Err(Verdict::NotReady);
        }
        self.take_receive(adapter).ok_or(Verdict::NotReady)
    }

    /// Puts one fragment of a send into a posted receive.
    fn place(
        &mut self,
        adapter: &mut Adapter,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Verdict> {
        let receive = self.claim(adapter)?;
        let prefix = if self.transport == Transport::Ud { GRH_LEN } else { 0 };
        let length = u64::from(header.total) + prefix as u64;
        if length > total_length(&receive.list) {
            if self.transport == Transport::Srd {
                self.rq.put_back(receive);
            } else {
                self.fail_receive(adapter, &receive, Failure::TOO_LONG);
                self.fail(adapter);
            }
            return Err(Verdict::BadRequest);
        }
        // `mlx5_copy_to_recv_wqe` in rdma-core.
        if self.transport == Transport::Rc
            && (1..=32).contains(&length)
            && adapter.profile().driver == "mlx5_core"
            && adapter.memory.starts_on_gpu(&receive.list)
        {
            misuse!(
                "mlx5 would scatter {length} bytes from its CQE to GPU memory with the processor"
            );
        }
        let mut placed = adapter.memory.scatter(
            receive.pd,
            &receive.list,
            prefix + header.offset as usize,
            payload,
        );
        if prefix != 0 && placed.is_ok() {
            let (form, ethernet) =
                (self.form(adapter, header), adapter.profile().link == Link::Ethernet);
            let gid = |port: Port, subnet| {
                port.gid(form, if ethernet && form == Form::LinkLocal { 0 } else { subnet })
            };
            let own = gid(adapter.port(self.device), adapter.settings.subnet(self.device));
            let grh =
                address::grh(gid(header.source(), header.src_subnet), own, form, payload.len());
            placed = adapter.memory.scatter(receive.pd, &receive.list, 0, &grh);
        }
        if placed.is_err() {
            self.fail_receive(adapter, &receive, Failure::BAD_LKEY);
            self.fail(adapter);
            return Err(if self.transport == Transport::Rc {
                Verdict::Unable
            } else {
                Verdict::Gone
            });
        }
        if header.is_last() {
            self.announce(adapter, &receive, header, length as u32);
        } else {
            self.inbound.claimed = Some(receive);
        }
        Ok(())
    }

    /// The network header that the receiver gets to see. EFA shows none.
    fn form(&self, adapter: &Adapter, header: &Header) -> Form {
        if self.transport == Transport::Ud && !adapter.profile().is_efa() {
            header.form
        } else {
            Form::Lid
        }
    }

    fn announce(&self, adapter: &mut Adapter, receive: &Receive, header: &Header, byte_len: u32) {
        let flag = |set, flag| if set { flag } else { 0 };
        let mislabelled = header.has_imm && adapter.settings.is_old_irdma(self.device);
        let wc = Wc {
            wr_id: receive.wr_id,
            opcode: if header.op == Op::Send && !mislabelled {
                wc::RECV
            } else {
                wc::RECV_RDMA_WITH_IMM
            },
            byte_len,
            imm_data: header.imm,
            qp_num: self.number,
            src_qp: if self.transport == Transport::Rc { 0 } else { header.src_qpn },
            wc_flags: flag(header.has_imm, wc_flag::WITH_IMM)
                | flag(self.form(adapter, header) != Form::Lid, wc_flag::GRH),
            slid: match adapter.profile().link {
                Link::Ethernet => 0,
                // EFA gives the number of the receiver's address handle for the sender.
                Link::Efa => self.ah_number(adapter, header).unwrap_or(u16::MAX),
                Link::InfiniBand => header.source().lid(),
            },
            ..Wc::default()
        };
        self.complete_receive(adapter, wc, header.solicited);
    }
}

pub(super) fn rights(op: Op) -> u32 {
    match op {
        Op::Send => 0,
        Op::Write => access::REMOTE_WRITE,
        Op::Read => access::REMOTE_READ,
        Op::CompareSwap | Op::FetchAdd => access::REMOTE_ATOMIC,
    }
}
