//! Shared workers and sleepers: nobody misses a wakeup.

use std::{thread, time::Duration};

use ucp::{Context, Endpoint, Shared, Status, Tag, Worker};

use crate::common::{on, on_each_transport};

/// Long enough for a waiting thread to have gone to sleep, most of the time.
const PAUSE: Duration = Duration::from_micros(300);

fn shared_pair(context: &Context) -> [(Worker<Shared>, Endpoint<Shared>); 2] {
    let [a, b] = [(); 2].map(|()| Worker::shared(context).unwrap());
    let to_b = a.connect(&b.address().unwrap()).unwrap();
    let to_a = b.connect(&a.address().unwrap()).unwrap();
    [(a, to_b), (b, to_a)]
}

/// Takes turns with the peer at counting, on one tag.
async fn count(peer: Endpoint<Shared>, tag: Tag, starts: bool) {
    for turn in 0..200_u8 {
        if (turn % 2 == 0) == starts {
            thread::sleep(PAUSE * u32::from(turn % 3));
            peer.tag_send(tag, vec![turn; 1 << (turn % 19)]).await.result.unwrap();
        } else {
            let room = vec![0; 1 << (turn % 19)];
            let (info, buf) = peer.handle().tag_recv(tag, room).await.into_result().unwrap();
            assert_eq!((info.len, buf[info.len - 1]), (buf.len(), turn));
        }
    }
}

#[test]
fn threads_block_on_one_worker_at_once() {
    on_each_transport(|context| {
        let sides = shared_pair(context);
        thread::scope(|threads| {
            for (tag, side) in (0..3).flat_map(|tag| [(tag, 0), (tag, 1)]) {
                let (mut worker, peer) = sides[side].clone();
                threads.spawn(move || worker.block_on(count(peer, Tag(tag), side == 0)));
            }
        });
    });
}

#[test]
fn a_driver_needs_no_reactor() {
    on_each_transport(|context| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let mut starts = false;
        let tasks = shared_pair(context).map(|(worker, peer)| {
            starts = !starts;
            runtime.spawn(async move { worker.run().await });
            runtime.spawn(count(peer, Tag(0), starts))
        });
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
    });
}

#[test]
fn a_post_from_another_thread_wakes_a_sleeper() {
    for transports in ["self", "posix", "tcp"] {
        on(transports, |context| {
            let mut worker = Worker::shared(context).unwrap();
            let own = worker.connect(&worker.address().unwrap()).unwrap();
            let poster = thread::spawn(move || {
                for round in 0..50 {
                    thread::sleep(PAUSE);
                    drop(own.tag_send(Tag(0), vec![round]));
                }
            });
            for round in 0..50 {
                assert_eq!(worker.wait(worker.tag_recv(Tag(0), vec![0])).buf, [round]);
            }
            poster.join().unwrap();
        });
    }
}

#[test]
fn a_sleep_ends_by_its_limit_or_by_a_signal() {
    on("self", |context| {
        let mut worker = Worker::new(context).unwrap();
        while worker.sleep(Some(PAUSE)).unwrap() {
            worker.progress();
        }
        let signal = worker.signal();
        let waker = thread::spawn(move || signal.wake());
        assert!(worker.sleep(None).unwrap());
        waker.join().unwrap();

        let mut request = worker.tag_recv(Tag(0), vec![0]);
        assert!(worker.wait_timeout(&mut request, PAUSE).is_none() && !request.is_done());
    });
}

#[test]
fn dropping_the_worker_wakes_its_tasks() {
    on("tcp", |context| {
        let (mut other, worker) = (Worker::new(context).unwrap(), Worker::shared(context).unwrap());
        let receive = worker.tag_recv(Tag(0), vec![0]);
        let mut listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let dropper = thread::spawn(move || {
            thread::sleep(10 * PAUSE);
            drop(worker);
        });
        assert_eq!(other.block_on(listener.incoming()).unwrap_err().status(), Status::Canceled);
        assert_eq!(other.block_on(receive).result.unwrap_err().status(), Status::Canceled);
        dropper.join().unwrap();
    });
}
