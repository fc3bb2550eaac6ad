//! One round of a session. Each side's operations follow from the seed, so the other side knows
//! what must arrive, and in which order.

use std::{future::poll_fn, pin::Pin, task::Poll};

use serde::{Deserialize, Serialize};
use ucp::{
    Am, AmId, Atomic, Generic, Iov, MemoryKind, Pack, RemoteRegion, Result, Status, Tag,
    TrySendError,
};

use super::{Random, buffer, session::Session, spread};
use crate::harness::{assert_same, pattern};

pub const HANDLER: AmId = AmId(1);
/// Messages of this size and more use rendezvous on every transport.
pub const LONG: usize = 512 << 10;
/// A region has two such windows, which rounds write in turn, and then the word for atomics.
const WINDOW: usize = 256 << 10;
pub const REGION: usize = 2 * WINDOW + 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Load {
    Eager,
    Rendezvous,
    Rma,
    /// More than the queues of any transport hold.
    Flood,
    /// Eager, rendezvous and RMA at once.
    Mixed,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Tag,
    Synchronous,
    Pieces,
    Packed,
    Active(Am),
    Stream,
}

#[derive(Clone, Copy, Debug)]
struct Message {
    kind: Kind,
    len: usize,
    /// Names the content.
    seed: u64,
}

/// What one side does in a round.
pub struct Plan {
    messages: Vec<Message>,
    /// A put that a get reads back: its place in the region, length and content.
    write: Option<(usize, usize, u64)>,
    atomics: Vec<Atomic<u64>>,
}

/// Something under way, and what it is.
pub type Step<'a> = (String, Pin<Box<dyn Future<Output = Result<()>> + 'a>>);

struct Packed(Vec<u8>);

impl Pack for Packed {
    fn pack(&self) -> Vec<u8> {
        self.0.clone()
    }
}

impl Plan {
    pub fn new(seed: u64, side: u8, round: u32, load: Load) -> Self {
        let random =
            &mut Random::new(Random::new(seed ^ u64::from(round) << 1 ^ u64::from(side)).any());
        let mut plan = Self { messages: Vec::new(), write: None, atomics: Vec::new() };
        let count = |random: &mut Random, part, most| match load {
            Load::Mixed => random.below(most + 1),
            _ if load == part => 1 + random.below(most),
            _ => 0,
        };
        let (eager, rendezvous) = (Am::new(HANDLER).eager(), Am::new(HANDLER).rendezvous());
        let mut sizes = Vec::new();
        for _ in 0..count(random, Load::Eager, 48) {
            let tags = [Kind::Tag, Kind::Tag, Kind::Synchronous, Kind::Pieces, Kind::Packed];
            sizes.push(match random.below(4) {
                0 => (Kind::Active(eager), spread(random, 0, 64 << 10)),
                1 => (Kind::Stream, spread(random, 1, 32 << 10)),
                _ => (random.pick(&tags), spread(random, 0, 4 << 10)),
            });
        }
        let shortest = if load == Load::Mixed { 1 } else { LONG };
        for _ in 0..count(random, Load::Rendezvous, 3) {
            let kinds = [Kind::Tag, Kind::Synchronous, Kind::Pieces, Kind::Active(rendezvous)];
            sizes.push((random.pick(&kinds), spread(random, shortest, 1 << 20)));
        }
        sizes.extend((load == Load::Flood).then_some((Kind::Stream, 8 << 20)));
        while !sizes.is_empty() {
            let (kind, len) = sizes.swap_remove(random.below(sizes.len()));
            plan.messages.push(Message { kind, len, seed: random.any() });
        }
        for _ in 0..count(random, Load::Rma, 6) {
            let (len, value) = (spread(random, 1, WINDOW), random.any());
            let place = round as usize % 2 * WINDOW + random.below(WINDOW - len + 1);
            plan.write = Some((place, len, value));
            let swap = Atomic::CompareSwap { current: 0, new: value };
            let kinds = [Atomic::Add, Atomic::And, Atomic::Or, Atomic::Xor, Atomic::Swap];
            plan.atomics.push(kinds.get(random.below(6)).map_or(swap, |kind| kind(value)));
        }
        plan
    }

    /// The number of operations, and their bytes.
    pub fn size(&self) -> (u64, u64) {
        let moved = self.write.iter().flat_map(|write| [write.1; 2]);
        let lens = self.messages.iter().map(|it| it.len).chain(moved);
        let lens = lens.chain(self.atomics.iter().map(|_| 8));
        lens.fold((0, 0), |(count, bytes), len| (count + 1, bytes + len as u64))
    }

    /// Posts this side's operations, in order.
    pub fn send<'a>(&'a self, session: &'a Session, remote: &'a RemoteRegion) -> Vec<Step<'a>> {
        let mut steps: Vec<Step<'a>> = Vec::new();
        let endpoint = remote.endpoint();
        for (index, message) in self.messages.iter().enumerate() {
            let (mut bytes, tag) = (pattern(message.seed, message.len), session.tag(index));
            let mut add = |sent| steps.push((format!("sending {message:?}"), sent));
            match message.kind {
                Kind::Tag if message.len < 64 => match endpoint.try_tag_send(tag, &bytes) {
                    Ok(()) => {}
                    Err(TrySendError::Failed(error)) => add(Box::pin(async { Err(error) })),
                    Err(_) => add(ended(endpoint.tag_send(tag, buffer(bytes)))),
                },
                Kind::Tag => add(ended(endpoint.tag_send(tag, buffer(bytes)))),
                Kind::Synchronous => add(ended(endpoint.tag_send_sync(tag, buffer(bytes)))),
                Kind::Pieces => {
                    let tail = bytes.split_off(message.len / 3);
                    add(ended(endpoint.tag_send(tag, Iov(vec![buffer(bytes), buffer(tail)]))));
                }
                Kind::Packed => add(ended(endpoint.tag_send(tag, Generic(Packed(bytes))))),
                Kind::Active(how) => {
                    add(ended(endpoint.am_send(how, &tag.0.to_le_bytes(), buffer(bytes))))
                }
                Kind::Stream => add(ended(endpoint.stream_send(buffer(bytes)))),
            }
        }
        if let Some((place, len, seed)) = self.write {
            let put = remote.put(place as u64, buffer(pattern(seed, len)));
            endpoint.handle().fence();
            let get = remote.get(place as u64, buffer(vec![0; len]));
            steps.push((format!("a put of {len}"), ended(put)));
            let got = async move {
                assert_same(&get.await.into_result()?.1, &pattern(seed, len), "a get");
                Ok(())
            };
            steps.push((format!("a get of {len}"), Box::pin(got)));
            steps.push(("atomics".into(), Box::pin(self.run_atomics(session, remote))));
        }
        steps
    }

    async fn run_atomics(&self, session: &Session, remote: &RemoteRegion) -> Result<()> {
        const WORD: u64 = 2 * WINDOW as u64;
        // Few lanes have atomics on GPU memory.
        let atomics = if remote.kind() == MemoryKind::Host { &self.atomics[..] } else { &[] };
        for (index, &atomic) in atomics.iter().enumerate() {
            let old = session.word.get();
            let (atomic, new) = match atomic {
                Atomic::Add(value) => (atomic, old.wrapping_add(value)),
                Atomic::And(value) => (atomic, old & value),
                Atomic::Or(value) => (atomic, old | value),
                Atomic::Xor(value) => (atomic, old ^ value),
                Atomic::Swap(value) => (atomic, value),
                Atomic::CompareSwap { new, .. } => (Atomic::CompareSwap { current: old, new }, new),
                _ => unreachable!(),
            };
            session.word.set(new);
            if index % 2 == 1 && matches!(atomic, Atomic::Add(_) | Atomic::Xor(_)) {
                remote.update(WORD, atomic).await.result?;
                session.handle.fence();
            } else {
                assert_eq!(remote.fetch(WORD, atomic).await.result?, old, "before {atomic:?}");
            }
        }
        remote.endpoint().flush().await.result
    }

    /// Posts the receives for the peer's plan, in order.
    pub fn receive<'a>(&'a self, session: &'a Session, remote: &RemoteRegion) -> Vec<Step<'a>> {
        let (mut steps, mut active): (Vec<Step<'a>>, _) = Default::default();
        for (index, &message) in self.messages.iter().enumerate() {
            let mut add = |received| steps.push((format!("receiving {message:?}"), received));
            match message.kind {
                Kind::Active(_) => Vec::push(&mut active, (session.tag(index), message)),
                Kind::Stream => {
                    let received = remote.endpoint().stream_recv_all(buffer(vec![0; message.len]));
                    add(Box::pin(async move {
                        message.check(&received.await.into_result()?.1);
                        Ok(())
                    }));
                }
                // Each takes any of the session's messages, so that only their order pairs them.
                _ => {
                    let received = session.receive(session.data(), message.len);
                    add(Box::pin(async move {
                        match received.await {
                            Ok((tag, bytes)) if tag == session.tag(index) => message.check(&bytes),
                            Err(error) if error.status() != Status::Truncated => return Err(error),
                            // A peer that is cut off gives up each RTS, and later messages move up.
                            other => {
                                let other = other.map(|(tag, _)| tag);
                                let failure = session.failure();
                                return Err(
                                    failure.unwrap_or_else(|| panic!("{other:?} for {index}"))
                                );
                            }
                        }
                        Ok(())
                    }));
                }
            }
        }
        steps.push(("active messages".into(), Box::pin(receive_active(session, active))));
        steps
    }

    /// Checks the target's memory, once the peer has said that its round is over.
    pub fn check_written(&self, read: impl FnOnce(usize, &mut [u8])) {
        if let Some((place, len, seed)) = self.write {
            let mut bytes = vec![0; len];
            read(place, &mut bytes);
            assert_same(&bytes, &pattern(seed, len), "a put");
        }
    }
}

impl Message {
    fn check(&self, bytes: &[u8]) {
        assert_same(bytes, &pattern(self.seed, self.len), format_args!("{self:?}"));
    }
}

fn ended<B: 'static>(request: ucp::Request<(), B>) -> Pin<Box<dyn Future<Output = Result<()>>>> {
    Box::pin(async { request.await.result })
}

async fn receive_active(session: &Session, expected: Vec<(Tag, Message)>) -> Result<()> {
    for (tag, message) in expected {
        let next = poll_fn(|_| match session.inbox.borrow_mut().pop_front() {
            Some(arrived) => Poll::Ready(Ok(arrived)),
            None => {
                session.heard.get().map_or(Poll::Pending, |error| Poll::Ready(Err(error.clone())))
            }
        });
        let arrived = next.await?;
        assert_eq!(arrived.header(), tag.0.to_le_bytes(), "the order of active messages");
        let room = buffer(vec![0; arrived.data_len()]);
        message.check(&arrived.receive(room).await.into_result()?.1);
    }
    Ok(())
}
