//! An RPC server on multi-threaded tokio, and a client that calls it.

use std::{io, time::Duration};

use tokio::task::JoinSet;
use ucp::{Context, Method, Worker};

/// Sums the bytes of its argument.
const SUM: Method = Method::new(1).with_limit(16 << 20);

/// Makes calls of 1 byte to 4 MiB at once, and returns the sum of the replies.
#[tokio::main]
async fn run(context: &Context) -> io::Result<u64> {
    let mut server = Worker::shared(context)?;
    server.on_call(SUM, |call| {
        tokio::spawn(async move {
            let sum: u64 = call.argument().iter().map(|&byte| u64::from(byte)).sum();
            call.reply(sum.to_string());
        });
    });
    let service = server.serve("127.0.0.1:0")?;
    tokio::spawn(server.run());

    let client = Worker::shared(context)?;
    tokio::spawn(client.run());
    let peer = client.dial(service.address())?;
    let call =
        |power: u32| peer.call_timeout(SUM, vec![1; 1_usize << power], Duration::from_secs(60));
    let mut total = 0;
    for reply in (0..=22).map(call).collect::<JoinSet<_>>().join_all().await {
        total += String::from_utf8_lossy(&reply?).parse::<u64>().map_err(io::Error::other)?;
    }
    client.close().await?;
    server.close().await?;
    Ok(total)
}

fn main() -> io::Result<()> {
    println!("the server summed {} bytes", run(&Context::from_env()?)?);
    Ok(())
}

#[cfg(test)]
#[path = "../tests/api/common.rs"]
mod common;

#[test]
fn every_call_is_answered() {
    common::on_each_transport(|context| assert_eq!(run(context).unwrap(), (1 << 23) - 1));
}
