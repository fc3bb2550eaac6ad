//! The messages of the wireup state machine.
//!
//! ```text
//! 1 request | attempt u32 | flags u8 | session u64, or 0 | answered u32 | lanes u8, each:
//!             sender's index u8, receiver's u8, endpoint address bytes | the sender's worker address
//! 2 reply   | to the end, for each lane: endpoint address bytes
//! 3 refusal | lane u8 | is a shortage u8 | cause str
//! 4 probe   | worker u64 | attempt u32 | lane u8 | is a move u8 | proof u64
//! 5 echo
//! 6 ready
//! 7 crowded
//! 8 gone
//! flags, from the lowest bit: has aux | is a move | insists | is a return | has answered
//! ```

use ucs::Result;

use crate::{Address, Kind, Lane, MAX_IFACES, Plan, Reader, Writer};

/// Asks for a connection. Once unpacked, the plan is from the receiver's point of view.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub attempt: u32,
    /// The lanes are to replace those of a connection that is up.
    pub is_move: bool,
    /// The caller will not take datagrams instead.
    pub insists: bool,
    /// The move leads back toward the connection's first lanes.
    pub is_return: bool,
    /// The connection that the lanes are for, unless it is a new one.
    pub session: Option<u64>,
    /// The receiver's attempt that the sender has last answered.
    pub answered: Option<u32>,
    pub plan: Plan,
    pub endpoints: Vec<Vec<u8>>,
    pub from: Address,
}

#[derive(Clone, Debug)]
pub(crate) enum Message {
    Request(Box<Request>),
    Reply {
        endpoints: Vec<Vec<u8>>,
    },
    Refusal {
        lane: u8,
        is_shortage: bool,
        cause: String,
    },
    Probe {
        worker: u64,
        attempt: u32,
        lane: u8,
        is_move: bool,
        proof: u64,
    },
    Echo,
    Ready,
    /// The callee has no room for more paired lanes.
    Crowded,
    /// It does not have the session.
    Gone,
}

impl Message {
    pub fn pack(&self) -> Vec<u8> {
        let mut out = Writer::new(Kind::Wireup);
        match self {
            Self::Request(request) => {
                let Plan { lanes, has_aux } = &request.plan;
                let flags = u8::from(*has_aux)
                    | u8::from(request.is_move) << 1
                    | u8::from(request.insists) << 2
                    | u8::from(request.is_return) << 3
                    | u8::from(request.answered.is_some()) << 4;
                out.u8(1).u32(request.attempt).u8(flags).u64(request.session.unwrap_or(0));
                out.u32(request.answered.unwrap_or(0)).u8(lanes.len() as u8);
                for (lane, endpoint) in lanes.iter().zip(&request.endpoints) {
                    out.u8(lane.local).u8(lane.remote).bytes(endpoint);
                }
                out.raw(&request.from.pack())
            }
            Self::Reply { endpoints } => endpoints.iter().fold(out.u8(2), |out, it| out.bytes(it)),
            Self::Refusal { lane, is_shortage, cause } => {
                out.u8(3).u8(*lane).u8((*is_shortage).into()).str(cause)
            }
            Self::Probe { worker, attempt, lane, is_move, proof } => {
                out.u8(4).u64(*worker).u32(*attempt).u8(*lane).u8((*is_move).into()).u64(*proof)
            }
            Self::Echo => out.u8(5),
            Self::Ready => out.u8(6),
            Self::Crowded => out.u8(7),
            Self::Gone => out.u8(8),
        };
        out.finish()
    }

    pub fn unpack(packed: &[u8]) -> Result<Self> {
        let mut bytes = Reader::new(Kind::Wireup, packed)?;
        let mut endpoints = Vec::new();
        Ok(match bytes.u8()? {
            1 => {
                let (attempt, flags) = (bytes.u32()?, bytes.u8()?);
                let [is_move, insists, is_return] = [2, 4, 8].map(|bit| flags & bit != 0);
                let session = Some(bytes.u64()?).filter(|&it| it != 0);
                let answered = Some(bytes.u32()?).filter(|_| flags & 16 != 0);
                let mut plan = Plan { has_aux: flags & 1 != 0, lanes: Vec::new() };
                for _ in 0..bytes.u8()? {
                    plan.lanes.push(Lane { remote: bytes.u8()?, local: bytes.u8()? });
                    endpoints.push(bytes.bytes()?.to_vec());
                }
                let from = Address::unpack(bytes.rest())?;
                if !(plan.main() + 1..=MAX_IFACES).contains(&plan.lanes.len()) {
                    return Err(bytes.damaged());
                }
                Self::Request(Box::new(Request {
                    attempt,
                    is_move,
                    insists,
                    is_return,
                    session,
                    answered,
                    plan,
                    endpoints,
                    from,
                }))
            }
            2 => {
                while !bytes.is_empty() {
                    endpoints.push(bytes.bytes()?.to_vec());
                }
                Self::Reply { endpoints }
            }
            3 => Self::Refusal {
                lane: bytes.u8()?,
                is_shortage: bytes.u8()? != 0,
                cause: bytes.str()?,
            },
            4 => Self::Probe {
                worker: bytes.u64()?,
                attempt: bytes.u32()?,
                lane: bytes.u8()?,
                is_move: bytes.u8()? != 0,
                proof: bytes.u64()?,
            },
            5 => Self::Echo,
            6 => Self::Ready,
            7 => Self::Crowded,
            8 => Self::Gone,
            _ => return Err(bytes.damaged()),
        })
    }
}
