//! Streams as `AsyncRead` and `AsyncWrite`.

use std::{io::ErrorKind, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    time::timeout,
};

use crate::runtimes::{join, on_each_runtime, pattern, running};

#[test]
fn a_stream_that_is_shut_down_ends_one_way_and_still_carries_the_echo() {
    on_each_runtime(&[], async |context| {
        let (client, server) = (running(context), running(context));
        for (len, dials) in [(0, true), (5, false), (3 << 20, true)] {
            let [near, far] = join(&client, &server, dials).await;
            let echo =
                tokio::spawn(async move { copy(&mut far.stream(), &mut far.stream()).await });
            let (mut stream, mut back) = (near.stream(), Vec::new());
            stream.write_all(&pattern(len)).await.unwrap();
            stream.shutdown().await.unwrap();
            let error = near.stream().write(b"more").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BrokenPipe);
            // The task's end drops its endpoint, which ends the other direction.
            stream.read_to_end(&mut back).await.unwrap();
            assert_eq!(echo.await.unwrap().unwrap(), len as u64);
            assert!(back == pattern(len));
            stream.shutdown().await.unwrap();
        }
    });
}

#[test]
fn only_an_end_in_good_order_reads_as_the_end() {
    on_each_runtime(&[], async |context| {
        for (aborts, dials) in [(true, true), (true, false), (false, true), (false, false)] {
            let (client, server) = (running(context), running(context));
            let [near, far] = join(&client, &server, dials).await;
            near.stream().write_all(b"so far").await.unwrap();
            assert_eq!(far.stream().read_u8().await.unwrap(), b's');
            if aborts { near.abort().await.result } else { client.close().await }.unwrap();
            let mut rest = Vec::new();
            let end = far.stream().read_to_end(&mut rest).await.map_err(|error| error.kind());
            assert_eq!(end, if aborts { Err(ErrorKind::ConnectionReset) } else { Ok(5) });
            assert_eq!(rest, b"o far");
        }
    });
}

#[test]
fn reads_that_are_dropped_with_their_stream_lose_nothing() {
    on_each_runtime(&[], async |context| {
        let (client, server) = (running(context), running(context));
        let [near, far] = join(&client, &server, true).await;
        let mut got = Vec::<u8>::new();
        for piece in pattern(20_000).chunks(200) {
            // The bytes come for this read, which is never polled again.
            let (mut stream, mut room) = (far.stream(), [0; 300]);
            tokio::select! {
                biased;
                _ = stream.read(&mut room) => panic!("nothing has been sent"),
                () = async {} => near.stream().write_all(piece).await.unwrap(),
            }
            near.stream().flush().await.unwrap();
            tokio::task::yield_now().await;
            drop(stream);
            far.stream().read_exact(&mut room[..200]).await.unwrap();
            got.extend(&room[..200]);
        }
        assert!(got == pattern(20_000));
    });
}

#[test]
fn a_writer_waits_for_a_reader_that_does_not_read() {
    on_each_runtime(&[("MAX_UNEXPECTED", "1M")], async |context| {
        let (client, server) = (running(context), running(context));
        let [near, far] = join(&client, &server, true).await;
        let (mut stream, piece, mut written) = (near.stream(), vec![7; 100_000], 0);
        while let Ok(count) = timeout(Duration::from_millis(30), stream.write(&piece)).await {
            written += count.unwrap() as u64;
            assert!(written < 16 << 20, "nothing holds the writer back");
        }
        let (mut reader, mut sink) = (far.stream(), tokio::io::sink());
        let (read, shut) = tokio::join!(copy(&mut reader, &mut sink), stream.shutdown());
        assert_eq!((read.unwrap(), shut.unwrap()), (written, ()));
    });
}
