//! What both libraries are given to do. Every byte of an argument and of its reply is written to
//! fresh memory by its sender, and read by its receiver.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::Result;

/// Calls that end within this time are not counted: connections and buffers are still growing.
const WARM_UP: Duration = Duration::from_millis(100);

pub trait Client: Clone + Send + 'static {
    fn call(&mut self, argument: Vec<u8>) -> impl Future<Output = Result<impl AsRef<[u8]>>> + Send;
}

/// The byte that a payload is made of.
fn read(payload: &[u8]) -> u8 {
    let (any, all) = payload.iter().fold((0, u8::MAX), |(any, all), it| (any | it, all & it));
    assert_eq!(any, all, "a payload is damaged");
    any
}

/// A server's reply.
pub fn answer(argument: &[u8]) -> Vec<u8> {
    vec![read(argument) + 1; argument.len()]
}

/// The calls a second of `tasks` that each make one after another.
pub async fn measure<C: Client>(
    client: C,
    len: usize,
    tasks: usize,
    time: Duration,
) -> Result<f64> {
    let start = Instant::now() + WARM_UP;
    let caller = |mut client: C| async move {
        let mut count = 0_u64;
        // Not 0, for which the allocator may spare the writing.
        for byte in (1..u8::MAX).cycle() {
            let reply = client.call(vec![byte; len]).await?;
            assert_eq!((read(reply.as_ref()), reply.as_ref().len()), (byte + 1, len));
            match Instant::now().checked_duration_since(start) {
                Some(since) if since >= time => break,
                since => count += u64::from(since.is_some()),
            }
        }
        Result::Ok(count)
    };
    let callers: JoinSet<_> = std::iter::repeat_n(client, tasks).map(caller).collect();
    let count = callers.join_all().await.into_iter().sum::<Result<u64>>()?;
    Ok(count as f64 / time.as_secs_f64())
}
