//! Calls: each ends once, whatever the server does.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    task::{JoinSet, yield_now},
    time::timeout,
};
use ucp::{Call, Context, Method, Part, Shared, Status, Worker};

use crate::{
    common::on_each_transport,
    runtimes::{join, on_each_runtime, pattern, running},
};

const ECHO: Method = Method::new(u16::MAX);
/// The test answers it.
const HOLD: Method = Method::new(0).with_limit(2 << 20);
/// A length that travels with its call, and one that is fetched.
const LENGTHS: [usize; 2] = [8, 1 << 20];
const MOMENT: Duration = Duration::from_millis(5);

fn server(context: &Context) -> (Worker<Shared>, UnboundedReceiver<Call<Shared>>) {
    let (mut worker, (hold, held)) = (running(context), unbounded_channel());
    worker.on_call(HOLD, move |call| drop(hold.send(call)));
    worker.on_call(ECHO, |mut call| {
        tokio::spawn(async move {
            let argument = call.take_argument();
            call.reply(argument);
        });
    });
    (worker, held)
}

async fn until_freed(buffer: &Arc<[u8]>) {
    while Arc::strong_count(buffer) > 1 {
        yield_now().await;
    }
}

#[test]
fn calls_of_every_length_from_many_tasks_get_their_own_replies() {
    for settings in [&[][..], &[("RNDV_THRESH", "1")], &[("RNDV_THRESH", "inf")]] {
        on_each_runtime(settings, async |context| {
            let ((server, _), client) = (server(context), running(context));
            let service = server.serve("127.0.0.1:0").unwrap();
            let mut tasks = JoinSet::new();
            for peer in [client.dial(service.address()), client.connect(&server.address().unwrap())]
            {
                for len in (0..22).flat_map(|power| [(1 << power) - 1, 1 << power]) {
                    let peer = peer.clone().unwrap();
                    tasks.spawn(async move {
                        peer.call(ECHO, pattern(len)).await.unwrap() == pattern(len)
                    });
                }
            }
            assert_eq!(tasks.join_all().await, [true; 88]);
        });
    }
}

#[test]
fn a_call_that_gets_no_reply_says_why_and_the_endpoint_goes_on() {
    on_each_runtime(&[], async |context| {
        let ((mut server, mut held), client) = (server(context), running(context));
        let (panics, terse) = (Method::new(3), ECHO.with_limit(7));
        server.on_call(panics, |_call| std::panic::resume_unwind(Box::new("on purpose")));
        let [peer, _far] = join(&client, &server, true).await;
        for len in LENGTHS {
            let status = async |method| peer.call(method, vec![0; len]).await.unwrap_err().status();
            assert_eq!(status(Method::new(9)).await, Status::Unsupported);
            assert_eq!(status(panics).await, Status::Panicked);
            assert_eq!(status(terse).await, Status::ExceedsLimit);

            let mut ended = async |end: fn(Call<Shared>)| {
                let reply = peer.call(HOLD, vec![0; len]);
                end(held.recv().await.unwrap());
                reply.await.unwrap_err()
            };
            assert_eq!(ended(drop).await.status(), Status::Canceled);
            let error = ended(|call| call.fail("it's \x1b[2Jbad\n")).await;
            assert_eq!((error.status(), error.cause()), (Status::Rejected, r"it's \u{1b}[2Jbad\n"));
            assert_eq!(ended(|call| call.fail("€".repeat(9000))).await.cause(), "€".repeat(341));
            let error = ended(|call| call.reply(Part::new("short", 0..9))).await;
            assert!(error.cause().contains("0..9 is not a range"), "{error}");
        }
        let error = peer.call(HOLD, vec![0; (2 << 20) + 1]).await.unwrap_err();
        assert!(error.cause().ends_with("2097153 bytes are over its limit of 2097152"), "{error}");
        let error = peer.call(ECHO, Part::new("short", 0..9)).await.unwrap_err();
        assert_eq!(error.status(), Status::InvalidParam);
        assert_eq!(peer.call(ECHO, "still here").await.unwrap(), b"still here");
    });
}

#[test]
fn a_late_reply_is_freed_and_is_never_taken_for_the_next() {
    on_each_runtime(&[], async |context| {
        let ((server, mut held), client) = (server(context), running(context));
        let [peer, _far] = join(&client, &server, true).await;
        for (len, by_tokio) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let buffer: Arc<[u8]> = pattern(len).into();
            let limit = if by_tokio { Duration::MAX } else { MOMENT };
            let reply = peer.call_timeout(HOLD, Arc::clone(&buffer), limit);
            let late = held.recv().await.unwrap();
            if by_tokio {
                timeout(MOMENT, reply).await.unwrap_err();
            } else {
                assert_eq!(reply.await.unwrap_err().status(), Status::TimedOut);
            }
            let next = peer.call(HOLD, "next");
            let in_time = held.recv().await.unwrap();
            late.reply(Arc::clone(&buffer));
            until_freed(&buffer).await;
            in_time.reply("in time");
            assert_eq!(next.await.unwrap(), b"in time");
        }
    });
}

#[test]
fn calls_end_by_their_own_limits_in_any_order() {
    on_each_runtime(&[], async |context| {
        let ((server, _held), client) = (server(context), running(context));
        let [peer, _far] = join(&client, &server, true).await;
        let mut patient = peer.call_timeout(HOLD, "", Duration::from_secs(3600));
        timeout(MOMENT, &mut patient).await.unwrap_err();
        let start = std::time::Instant::now();
        let hasty = [4, 0, 2, 6].map(|moments| {
            let reply = peer.call_timeout(HOLD, "", MOMENT * moments);
            tokio::spawn(async move {
                assert_eq!(reply.await.unwrap_err().status(), Status::TimedOut);
                assert!(start.elapsed() >= MOMENT * moments);
            })
        });
        for task in hasty {
            task.await.unwrap();
        }
        timeout(MOMENT, &mut patient).await.unwrap_err();
    });
}

#[test]
fn a_call_ends_with_either_endpoint_and_with_either_worker() {
    on_each_runtime(&[], async |context| {
        for (way, dials) in (0..5).flat_map(|way| [(way, true), (way, false)]) {
            let ((server, mut held), client) = (server(context), running(context));
            let [near, far] = join(&client, &server, dials).await;
            let reply = tokio::spawn(near.call(HOLD, "anybody?"));
            let call = held.recv().await.unwrap();
            assert_eq!(*call.caller(), far);
            match way {
                0 => drop(far.close()),
                1 => drop(far.abort()),
                2 => server.close().await.unwrap(),
                3 => drop(near.close()),
                _ => client.close().await.unwrap(),
            }
            let status = if way < 3 { Status::ConnectionReset } else { Status::Canceled };
            assert_eq!(reply.await.unwrap().unwrap_err().status(), status, "{way}, {dials}");
            call.reply("too late");
        }
    });
}

#[test]
fn one_client_can_neither_fill_a_server_nor_hold_up_another() {
    on_each_runtime(&[("MAX_UNEXPECTED", "4M")], async |context| {
        let ((server, mut held), client) = (server(context), running(context));
        let [greedy, _far] = join(&client, &server, true).await;
        let [modest, _far] = join(&client, &server, true).await;

        let long: JoinSet<_> = (0..8).map(|_| greedy.call(HOLD, vec![0; 1 << 20])).collect();
        for _ in 0..8 {
            let call = held.recv().await.unwrap();
            assert!(modest.call(ECHO, pattern(1 << 20)).await.unwrap() == pattern(1 << 20));
            assert!(held.is_empty(), "the other arguments stay at their caller");
            call.reply("");
        }
        assert!(long.join_all().await.iter().all(Result::is_ok));

        // Each counts as 4 KiB.
        let mut short: Vec<_> = (0..1100).map(|_| greedy.call(HOLD, vec![0; 3840])).collect();
        assert_eq!(short.pop().unwrap().await.unwrap_err().status(), Status::ExceedsLimit);
        assert!((1020..=1025).contains(&held.len()), "{}", held.len());
        assert_eq!(modest.call(ECHO, "served").await.unwrap(), b"served");
    });
}

#[test]
fn short_calls_with_long_replies_wait_until_earlier_replies_have_left() {
    on_each_runtime(&[("MAX_UNEXPECTED", "4M")], async |context| {
        let (mut server, client) = (running(context), running(context));
        let (reply, (note, mut held)) = (Arc::<[u8]>::from(pattern(1 << 20)), unbounded_channel());
        let ours = Arc::clone(&reply);
        server.on_call(HOLD, move |call| {
            note.send(Arc::strong_count(&reply) - 2).unwrap();
            call.reply(Arc::clone(&reply));
        });
        let [peer, _far] = join(&client, &server, true).await;
        let calls: Vec<_> = (0..40).map(|it| peer.call(HOLD, vec![0; LENGTHS[it / 36]])).collect();
        for call in calls {
            assert!(call.await.unwrap() == ours);
            // One fills the quarter, and one may be on its way out of the account.
            let unsent = held.recv().await.unwrap();
            assert!(unsent <= 2, "the handler ran with {unsent} replies unsent");
        }
    });
}

#[test]
fn a_local_worker_calls_itself_with_no_runtime() {
    on_each_transport(|context| {
        let (mut worker, count) = (Worker::new(context).unwrap(), Rc::new(Cell::new(0)));
        let (seen, mut held) = (Rc::clone(&count), Vec::new());
        worker.on_call(HOLD, move |call| held.push(call));
        worker.on_call(ECHO, move |call| {
            seen.set(seen.get() + 1);
            let argument: Rc<[u8]> = call.argument().into();
            call.reply(argument);
        });
        let peer = worker.connect(&worker.address().unwrap()).unwrap();
        for len in LENGTHS {
            assert!(worker.block_on(peer.call(ECHO, pattern(len))).unwrap() == pattern(len));
        }
        let error = worker.block_on(peer.call_timeout(HOLD, "", MOMENT)).unwrap_err();
        assert_eq!((error.status(), count.get()), (Status::TimedOut, 2));
    });
}
