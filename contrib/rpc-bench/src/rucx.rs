//! rucx, as its manual shows it. Each call gets a task on the server, as it does with tonic.

use std::net::SocketAddr;

use ucp::{Context, Endpoint, Method, Shared, Worker};

use crate::{Result, work};

const ANSWER: Method = Method::new(1);

pub async fn serve(at: SocketAddr) -> Result<()> {
    let mut worker = Worker::shared(&Context::from_env()?)?;
    worker.on_call(ANSWER, |call| {
        tokio::spawn(async move {
            let reply = work::answer(call.argument());
            call.reply(reply);
        });
    });
    let server = worker.serve(at)?;
    println!("{}", server.address());
    let Err(error) = tokio::spawn(worker.run()).await?;
    Err(error.into())
}

pub async fn connect(server: SocketAddr) -> Result<impl work::Client> {
    let worker = Worker::shared(&Context::from_env()?)?;
    tokio::spawn(worker.run());
    let peer = worker.dial(server)?;
    peer.ready().await?;
    Ok(peer)
}

impl work::Client for Endpoint<Shared> {
    async fn call(&mut self, argument: Vec<u8>) -> Result<impl AsRef<[u8]>> {
        Ok(Endpoint::call(self, ANSWER, argument).await?)
    }
}
