//! The messages of the wireup state machine.
//!
//! ```text
//! 1 request | attempt u32 | has aux u8 | lanes u8, each: sender's index u8, receiver's u8,
//!             endpoint address bytes | the sender's worker address
//! 2 reply   | to the end, for each lane: endpoint address bytes
//! 3 refusal | lane u8 | cause str
//! 4 probe   | worker u64 | attempt u32 | lane u8
//! 5 echo
//! 6 ready
//! ```

use ucs::Result;

use crate::{Address, Kind, Lane, MAX_IFACES, Plan, Reader, Writer};

/// Asks for a connection. Once unpacked, the plan is from the receiver's point of view.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub attempt: u32,
    pub plan: Plan,
    pub endpoints: Vec<Vec<u8>>,
    pub from: Address,
}

#[derive(Clone, Debug)]
pub(crate) enum Message {
    Request(Box<Request>),
    Reply { endpoints: Vec<Vec<u8>> },
    Refusal { lane: u8, cause: String },
    Probe { worker: u64, attempt: u32, lane: u8 },
    Echo,
    Ready,
}

impl Message {
    pub fn pack(&self) -> Vec<u8> {
        let mut out = Writer::new(Kind::Wireup);
        match self {
            Self::Request(request) => {
                let Plan { lanes, has_aux } = &request.plan;
                out.u8(1).u32(request.attempt).u8((*has_aux).into()).u8(lanes.len() as u8);
                for (lane, endpoint) in lanes.iter().zip(&request.endpoints) {
                    out.u8(lane.local).u8(lane.remote).bytes(endpoint);
                }
                out.raw(&request.from.pack())
            }
            Self::Reply { endpoints } => endpoints.iter().fold(out.u8(2), |out, it| out.bytes(it)),
            Self::Refusal { lane, cause } => out.u8(3).u8(*lane).str(cause),
            Self::Probe { worker, attempt, lane } => out.u8(4).u64(*worker).u32(*attempt).u8(*lane),
            Self::Echo => out.u8(5),
            Self::Ready => out.u8(6),
        };
        out.finish()
    }

    pub fn unpack(packed: &[u8]) -> Result<Self> {
        let mut bytes = Reader::new(Kind::Wireup, packed)?;
        let mut endpoints = Vec::new();
        Ok(match bytes.u8()? {
            1 => {
                let attempt = bytes.u32()?;
                let mut plan = Plan { has_aux: bytes.u8()? != 0, lanes: Vec::new() };
                for _ in 0..bytes.u8()? {
                    plan.lanes.push(Lane { remote: bytes.u8()?, local: bytes.u8()? });
                    endpoints.push(bytes.bytes()?.to_vec());
                }
                let from = Address::unpack(bytes.rest())?;
                if !(plan.main() + 1..=MAX_IFACES).contains(&plan.lanes.len()) {
                    return Err(bytes.damaged());
                }
                Self::Request(Box::new(Request { attempt, plan, endpoints, from }))
            }
            2 => {
                while !bytes.is_empty() {
                    endpoints.push(bytes.bytes()?.to_vec());
                }
                Self::Reply { endpoints }
            }
            3 => Self::Refusal { lane: bytes.u8()?, cause: bytes.str()? },
            4 => Self::Probe { worker: bytes.u64()?, attempt: bytes.u32()?, lane: bytes.u8()? },
            5 => Self::Echo,
            6 => Self::Ready,
            _ => return Err(bytes.damaged()),
        })
    }
}
