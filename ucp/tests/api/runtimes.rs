//! Running a test on both of tokio's schedulers, and the workers that it needs there.

use tokio::runtime::Builder;
use ucp::{Context, Endpoint, Shared, Worker};

use crate::common::with;

pub fn on_each_runtime(settings: &[(&str, &str)], test: impl AsyncFn(&Context)) {
    for transports in ["posix,cma", "tcp"] {
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            with(transports, settings, |context| {
                builder.worker_threads(2).enable_all().build().unwrap().block_on(test(context));
            });
        }
    }
}

/// A worker that a task runs.
pub fn running(context: &Context) -> Worker<Shared> {
    let worker = Worker::shared(context).unwrap();
    tokio::spawn(worker.run());
    worker
}

/// The endpoints of `client` and `server` to each other: through a listener, or else by address.
pub async fn join(
    client: &Worker<Shared>,
    server: &Worker<Shared>,
    dials: bool,
) -> [Endpoint<Shared>; 2] {
    if !dials {
        return [(client, server), (server, client)]
            .map(|(a, b)| a.connect(&b.address().unwrap()).unwrap());
    }
    let mut listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let near = client.dial(listener.address()).unwrap();
    [near, server.accept(listener.incoming().await.unwrap()).unwrap()]
}

/// Bytes that differ with their place and their length.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|place| ((place + len) % 251) as u8).collect()
}
