//! tonic, with its defaults. The payload is a `Bytes` field, which prost decodes without a copy.

use std::net::SocketAddr;

use bytes::Bytes;
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};

use crate::{Result, work};

include!(concat!(env!("OUT_DIR"), "/bench.Work.rs"));

#[derive(Clone, prost::Message)]
pub struct Payload {
    #[prost(bytes = "bytes", tag = "1")]
    bytes: Bytes,
}

struct Service;

#[tonic::async_trait]
impl work_server::Work for Service {
    async fn answer(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(Payload { bytes: work::answer(&request.get_ref().bytes).into() }))
    }
}

pub async fn serve(at: SocketAddr) -> Result<()> {
    // `Server::serve` turns Nagle's algorithm off too, but does not tell its port.
    let incoming = TcpIncoming::bind(at)?.with_nodelay(Some(true));
    println!("{}", incoming.local_addr()?);
    let server = Server::builder().add_service(work_server::WorkServer::new(Service));
    Ok(server.serve_with_incoming(incoming).await?)
}

pub async fn connect(server: SocketAddr) -> Result<impl work::Client> {
    Ok(work_client::WorkClient::connect(format!("http://{server}")).await?)
}

impl work::Client for work_client::WorkClient<Channel> {
    async fn call(&mut self, argument: Vec<u8>) -> Result<impl AsRef<[u8]>> {
        Ok(self.answer(Payload { bytes: argument.into() }).await?.into_inner().bytes)
    }
}
