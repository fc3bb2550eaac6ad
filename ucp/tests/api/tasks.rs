//! A worker among tokio's tasks: running it, dialling, back-pressure and closing.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime::Builder,
    task::LocalSet,
    time::timeout,
};
use ucp::{Context, Endpoint, Request, Shared, Status, Tag, Worker};

use crate::{
    common::{on, with},
    runtimes::{join, on_each_runtime, pattern, running},
};

const MOMENT: Duration = Duration::from_millis(30);

#[test]
fn a_client_needs_no_helper() {
    async fn client(context: Context, port: u16) -> io::Result<BytesMut> {
        let worker = Worker::shared(&context)?;
        tokio::spawn(worker.clone().run());
        let peer = worker.dial(format!("localhost:{port}"))?;
        let (info, mut buf) = worker.tag_recv(Tag(1), BytesMut::zeroed(64)).result().await?;
        peer.ready().await?;
        tokio::io::copy(&mut &pattern(1 << 20)[..], &mut peer.stream()).await?;
        peer.stream().shutdown().await?;
        worker.close().await?;
        Ok(buf.split_to(info.len))
    }
    on_each_runtime(&[], async |context| {
        let server = Worker::shared(context).unwrap();
        let driver = tokio::spawn(server.run_on_tokio());
        let mut listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let client = tokio::spawn(client(context.clone(), listener.address().port()));
        let (peer, mut file) =
            (server.accept(listener.incoming().await.unwrap()).unwrap(), Vec::new());
        peer.tag_send(Tag(1), Bytes::from("say hello").slice(4..)).result().await.unwrap();
        peer.stream().read_to_end(&mut file).await.unwrap();
        assert_eq!(client.await.unwrap().unwrap(), "hello");
        assert!(file == pattern(1 << 20));

        server.clone().close().await.unwrap();
        assert_eq!(driver.await.unwrap().unwrap_err().cause(), "the worker has been closed");
        assert_eq!(server.close().await.unwrap_err().status(), Status::Canceled);
    });
}

#[test]
fn a_server_that_cannot_be_found_or_refuses_fails_the_endpoint() {
    on_each_runtime(&[], async |context| {
        let worker = running(context);
        assert_eq!(worker.dial("cache-3").unwrap_err().status(), Status::InvalidParam);
        assert_eq!(worker.serve("7000").unwrap_err().status(), Status::InvalidParam);
        // No resolver is asked for such a name.
        let error = worker.dial("a\0b:7000").unwrap().ready().await.unwrap_err();
        assert!(error.cause().starts_with(r"server a\0b:7000: cannot look up"), "{error}");

        let mut listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let peer = worker.dial(listener.address()).unwrap();
        let request = listener.incoming().await.unwrap();
        timeout(MOMENT, peer.ready()).await.unwrap_err();
        request.reject();
        let error = io::Error::from(peer.ready().await.unwrap_err());
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_sender_that_waits_until_it_is_ready_holds_few_buffers() {
    on_each_runtime(&[("MAX_UNEXPECTED", "1M")], async |context| {
        let (client, server) = (running(context), running(context));
        let [peer, _far] = join(&client, &server, true).await;
        for len in [1000, 1 << 20] {
            let (message, mut sent): (Arc<[u8]>, _) = (pattern(len).into(), 0);
            while let Ok(ready) = timeout(MOMENT, peer.ready()).await {
                ready.unwrap();
                drop(peer.tag_send(Tag(1), Arc::clone(&message)));
                sent += 1;
                let held = Arc::strong_count(&message) - 1;
                assert!(held * len <= 64 << 20 && sent < 10_000, "{held} of {sent} are held");
            }
            let waiting = [(); 2]
                .map(|()| peer.clone())
                .map(|it| tokio::spawn(async move { it.ready().await }));
            let mut room = vec![0; len];
            for _ in 0..sent {
                room = server.tag_recv(Tag(1), room).result().await.unwrap().1;
            }
            for task in waiting {
                task.await.unwrap().unwrap();
            }
        }
    });
}

#[test]
fn a_receive_that_is_kept_survives_its_timeouts() {
    on_each_runtime(&[], async |context| {
        let (client, server) = (running(context), running(context));
        let [peer, _far] = join(&client, &server, false).await;
        let mut receive = server.tag_recv(Tag(1), BytesMut::zeroed(1 << 20)).result();
        timeout(Duration::ZERO, &mut receive).await.unwrap_err();
        timeout(Duration::ZERO, server.tag_recv(Tag(2), vec![0; 4])).await.unwrap_err();
        drop((peer.tag_send(Tag(2), "kept"), peer.tag_send(Tag(1), Bytes::from(pattern(1 << 20)))));
        assert!(receive.await.unwrap().1 == pattern(1 << 20));
        assert_eq!(server.tag_recv(Tag(2), vec![0; 4]).await.buf, b"kept");
    });
}

/// Sends more than a peer that nobody drives will take, and returns the last of those sends.
fn flood(peer: &Endpoint<Shared>) -> Request<(), Vec<u8>, Shared> {
    (0..FLOOD - 1).for_each(|_| drop(peer.tag_send(Tag(1), vec![0; 8000])));
    peer.tag_send(Tag(1), vec![0; 8000])
}

const FLOOD: usize = 2000;

#[test]
fn neither_a_close_nor_a_drop_blocks_the_runtime_for_a_slow_peer() {
    on_each_runtime(&[("CLOSE_TIMEOUT", "100s")], async |context| {
        for way in 0..3 {
            let [client, server] = [(); 2].map(|()| Worker::shared(context).unwrap());
            let [peer, _far] = join(&client, &server, false).await;
            let (last, start) = (flood(&peer), Instant::now());
            let mut close = None;
            match way {
                0 => close = Some(tokio::spawn(client.close())),
                1 => drop(timeout(MOMENT, client.close()).await.unwrap_err()),
                _ => drop(client),
            }
            tokio::task::yield_now().await;
            assert!(start.elapsed() < Duration::from_secs(50) && !last.is_done());
            assert_eq!(peer.flush().await.result.unwrap_err().status(), Status::Canceled);

            tokio::spawn(server.run());
            for _ in 0..FLOOD {
                server.tag_recv(Tag(1), vec![0; 8000]).await.result.unwrap();
            }
            last.await.result.unwrap();
            if let Some(close) = close {
                close.await.unwrap().unwrap();
            }
        }
    });
}

#[test]
fn a_close_that_gives_up_says_so() {
    on_each_runtime(&[("CLOSE_TIMEOUT", "30ms")], async |context| {
        let [client, server] = [(); 2].map(|()| Worker::shared(context).unwrap());
        let [peer, _far] = join(&client, &server, false).await;
        let last = flood(&peer);
        assert_eq!(client.close().await.unwrap_err().status(), Status::TimedOut);
        assert_eq!(last.await.result.unwrap_err().status(), Status::Canceled);
    });
}

#[test]
fn the_end_of_a_runtime_waits_until_the_peers_have_what_was_sent() {
    for is_spawned in [false, true] {
        with("tcp", &[("CLOSE_TIMEOUT", "100s")], |context| {
            let [client, mut server] = [(); 2].map(|()| Worker::shared(context).unwrap());
            let last = flood(&client.connect(&server.address().unwrap()).unwrap());
            let runtime = Builder::new_multi_thread().worker_threads(1).build().unwrap();
            runtime.block_on(async move {
                is_spawned.then(|| tokio::spawn(client.run()));
                drop(client);
            });
            let ending = std::thread::spawn(move || (drop(runtime), last.is_done()));
            for _ in 0..FLOOD {
                server.wait(server.tag_recv(Tag(1), vec![0; 8000])).result.unwrap();
            }
            assert!(ending.join().unwrap().1);
        });
    }
}

#[test]
fn a_local_worker_runs_and_closes_on_a_local_set() {
    on("tcp", |context| {
        let runtime = Builder::new_current_thread().build().unwrap();
        LocalSet::new().block_on(&runtime, async {
            let [a, b] = [(); 2].map(|()| Worker::new(context).unwrap());
            let drivers = [&a, &b].map(|worker| tokio::task::spawn_local(worker.run()));
            let text: std::rc::Rc<[u8]> = pattern(100).into();
            drop(a.connect(&b.address().unwrap()).unwrap().tag_send(Tag(1), text));
            a.close().await.unwrap();
            assert_eq!(b.tag_recv(Tag(1), vec![0; 100]).await.buf, pattern(100));
            b.close().await.unwrap();
            for driver in drivers {
                assert_eq!(driver.await.unwrap().unwrap_err().status(), Status::Canceled);
            }
        });
    });
}
