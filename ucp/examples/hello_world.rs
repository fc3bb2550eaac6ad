//! Two workers greet each other. Between processes only the way that the address travels differs.

use std::{sync::mpsc, thread};

use ucp::{Context, Generic, Result, Tag, Worker};

const ADDRESS: Tag = Tag(1);
const GREETING: Tag = Tag(2);

fn server(context: &Context, publish: &mpsc::Sender<Vec<u8>>) -> Result<()> {
    let mut worker = Worker::new(context)?;
    publish.send(worker.address()?).expect("the client is waiting");

    // An empty generic vector receives a message of any length.
    let (_, address) = worker.wait(worker.tag_recv(ADDRESS, Generic(Vec::new()))).into_result()?;
    let client = worker.connect(&address.0)?;
    worker.wait(client.tag_send(GREETING, "Hello, world")).result?;
    worker.wait(client.close()).result
}

fn client(context: &Context, address: &[u8]) -> Result<String> {
    let mut worker = Worker::new(context)?;
    let server = worker.connect(address)?;
    worker.wait(server.tag_send(ADDRESS, worker.address()?)).result?;

    let (info, buf) = worker.wait(worker.tag_recv(GREETING, vec![0; 64])).into_result()?;
    Ok(String::from_utf8_lossy(&buf[..info.len]).into_owned())
}

fn greet(context: &Context) -> Result<String> {
    let (publish, published) = mpsc::channel();
    thread::scope(|threads| {
        let server = threads.spawn(move || server(context, &publish));
        let greeting = published.recv().map(|address| client(context, &address));
        server.join().expect("the server does not panic")?;
        greeting.expect("a server that succeeds has published its address")
    })
}

fn main() -> Result<()> {
    println!("{}", greet(&Context::from_env()?)?);
    Ok(())
}

#[cfg(test)]
#[path = "../tests/api/common.rs"]
mod common;

#[test]
fn the_greeting_arrives() {
    common::on_each_transport(|context| assert_eq!(greet(context).unwrap(), "Hello, world"));
}
