//! An RPC server on multi-threaded tokio, and clients that call it.
//!
//! A call is an active message whose header is the tag for its answer. The handler only hands it
//! to a task, which fetches the argument, computes and answers.

use std::{
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    task::JoinSet,
};
use ucp::{Am, AmId, AmMessage, Context, Endpoint, Shared, Tag, Worker};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Sums the bytes of its argument.
const SUM: AmId = AmId(1);
const LONGEST_ARGUMENT: usize = 16 << 20;

/// Lets tokio's reactor wake the worker, which is quicker than `Worker::run`. It ends only on an
/// error.
#[allow(unsafe_code)]
async fn drive(mut worker: Worker<Shared>) -> Result {
    // SAFETY: a `Signal` owns its descriptor, which never changes.
    let fd = unsafe { AsyncFd::register_with_interest(worker.signal(), Interest::READABLE) }?;
    let Err(error) =
        worker.run_with(|cx| fd.poll_read_ready(cx).map_ok(|mut fd| fd.clear_ready())).await;
    Err(error.into())
}

async fn answer(call: AmMessage<'static, Shared>) -> Result {
    let client = call.reply().ok_or("the call has no reply endpoint")?;
    let tag = Tag(u64::from_le_bytes(call.header().try_into()?));
    let room = vec![0; call.data_len().min(LONGEST_ARGUMENT)];
    let (_, argument) = call.receive(room).await.into_result()?;
    let sum: u64 = argument.into_iter().map(u64::from).sum();
    Ok(client.tag_send(tag, Box::new(sum.to_le_bytes())).await.result?)
}

/// Starts a server among `tasks`, and returns where it listens.
fn serve(context: &Context, tasks: &mut JoinSet<Result>) -> Result<SocketAddr> {
    let mut worker = Worker::shared(context)?;
    worker.on_am(SUM, |_, call| {
        let call = call.keep();
        tokio::spawn(async {
            answer(call).await.map_err(|error| eprintln!("call failed: {error}"))
        });
    });
    // An endpoint is open for as long as it is held: here, until its client leaves.
    let clients = Arc::new(Mutex::new(Vec::new()));
    let remaining = Arc::clone(&clients);
    worker.on_error(move |gone, _| remaining.lock().unwrap().retain(|client| client != gone));

    let (handle, mut listener) = (worker.handle(), worker.listen((Ipv4Addr::LOCALHOST, 0).into())?);
    let address = listener.address();
    tasks.spawn(drive(worker));
    tasks.spawn(async move {
        loop {
            let request = listener.incoming().await?;
            let mut clients = clients.lock().unwrap();
            match handle.accept(request) {
                Ok(client) => clients.push(client),
                Err(error) => eprintln!("cannot accept a client: {error}"),
            }
        }
    });
    Ok(address)
}

async fn sum(server: Endpoint<Shared>, call: u64, argument: Vec<u8>) -> Result<u64> {
    let answer = server.handle().tag_recv(Tag(call), Box::new([0; 8]));
    server.am_send(Am::new(SUM).with_reply(), &call.to_le_bytes(), argument).await.result?;
    // A tag receive belongs to no endpoint, so only a time limit ends it if the server dies.
    let answer = tokio::time::timeout(std::time::Duration::from_secs(60), answer).await?;
    Ok(u64::from_le_bytes(*answer.into_result()?.1))
}

/// Makes calls of 1 byte to 4 MiB at once, and returns the sum of the answers.
async fn call_many(context: &Context) -> Result<u64> {
    let mut tasks = JoinSet::new();
    let address = serve(context, &mut tasks)?;

    let worker = Worker::shared(context)?;
    let server = worker.dial(address)?;
    tasks.spawn(drive(worker));
    let calls: JoinSet<_> =
        (0..=22).map(|call| sum(server.clone(), call, vec![1; 1 << call])).collect();
    let total = calls.join_all().await.into_iter().sum();
    server.close().await.result?;
    tasks.shutdown().await;
    total
}

fn run(context: &Context) -> Result<u64> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
    runtime.block_on(call_many(context))
}

fn main() -> Result {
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
