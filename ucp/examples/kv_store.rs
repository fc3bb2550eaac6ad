//! A key-value store whose server only lends memory: clients do everything with one-sided access.
//!
//! ```text
//! top of the heap u64 | buckets: key u64, value's offset u32 and length u32 | heap
//! ```
//!
//! Values are never overwritten. A writer puts its value in fresh room and then swaps the bucket's
//! pointer, so a reader needs no lock, and a client that dies blocks nobody.

use std::{num::NonZeroU64, thread};

use ucp::{Atomic, Context, Error, RemoteRegion, Result, Status, Worker};

const BUCKETS: u64 = 256;
const HEAP: u64 = 8 + BUCKETS * 16;
const SIZE: usize = 1 << 20;

struct Client {
    worker: Worker,
    store: RemoteRegion,
}

impl Client {
    fn connect(context: &Context, address: &[u8], key: &[u8]) -> Result<Self> {
        let worker = Worker::new(context)?;
        let store = worker.connect(address)?.import(key)?;
        Ok(Self { worker, store })
    }

    fn fetch(&mut self, offset: u64, atomic: Atomic<u64>) -> Result<u64> {
        self.worker.wait(self.store.fetch(offset, atomic)).result
    }

    /// The offset of the pointer in `key`'s bucket, which with `claim` is taken if it has none.
    fn find(&mut self, key: NonZeroU64, claim: bool) -> Result<Option<u64>> {
        let new = if claim { key.get() } else { 0 };
        for step in 0..BUCKETS {
            let bucket = 8 + (key.get() % BUCKETS + step) % BUCKETS * 16;
            match self.fetch(bucket, Atomic::CompareSwap { current: 0, new })? {
                0 => return Ok(claim.then_some(bucket + 8)),
                found if found == key.get() => return Ok(Some(bucket + 8)),
                _ => {}
            }
        }
        Ok(None)
    }

    fn set(&mut self, key: NonZeroU64, value: &[u8]) -> Result<()> {
        let full = || Error::new(Status::NoMemory, "the store is full");
        let (pointer, len) = (self.find(key, true)?.ok_or_else(full)?, value.len() as u64);
        let offset = HEAP + self.fetch(0, Atomic::Add(len))?;
        if offset + len > self.store.size() {
            return Err(full());
        }
        self.worker.scope(|scope| scope.wait(self.store.put(offset, scope.lend(value))).result)?;
        // Whoever sees the new pointer must see the value too.
        self.worker.fence();
        self.fetch(pointer, Atomic::Swap(offset << 32 | len)).map(drop)
    }

    fn get(&mut self, key: NonZeroU64) -> Result<Option<Vec<u8>>> {
        let Some(pointer) = self.find(key, false)? else { return Ok(None) };
        let (offset, len) = match self.fetch(pointer, Atomic::Or(0))? {
            0 => return Ok(None),
            pointer => (pointer >> 32, pointer as u32 as usize),
        };
        let (_, value) = self.worker.wait(self.store.get(offset, vec![0; len])).into_result()?;
        Ok(Some(value))
    }
}

/// Three clients store the squares of 1 to 30 at once, and a fourth looks up `keys`.
fn run(context: &Context, keys: [u64; 3]) -> Result<Vec<Option<String>>> {
    // The server makes no call after these.
    let server = Worker::new(context)?;
    let (region, address) = (server.expose(SIZE)?, server.address()?);
    let connect = || Client::connect(context, &address, region.key());

    thread::scope(|threads| {
        let writers = [1, 11, 21].map(|first: u64| {
            threads.spawn(move || {
                let mut client = connect()?;
                let mut keys = (first..first + 10).filter_map(NonZeroU64::new);
                keys.try_for_each(|key| client.set(key, key.get().pow(2).to_string().as_bytes()))
            })
        });
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer does not panic"))
    })?;

    let mut reader = connect()?;
    let text = |value: Vec<u8>| String::from_utf8_lossy(&value).into_owned();
    keys.into_iter().filter_map(NonZeroU64::new).map(|key| Ok(reader.get(key)?.map(text))).collect()
}

fn main() -> Result<()> {
    let keys = [7, 30, 31];
    println!("{keys:?} hold {:?}", run(&Context::from_env()?, keys)?);
    Ok(())
}

#[cfg(test)]
#[path = "../tests/api/common.rs"]
mod common;

#[test]
fn a_reader_sees_what_writers_stored() {
    common::on_each_transport(|context| {
        // 263 starts its search at the bucket that 7 has taken.
        assert_eq!(
            run(context, [7, 30, 263]).unwrap(),
            [Some("49".into()), Some("900".into()), None]
        );
    });
}
