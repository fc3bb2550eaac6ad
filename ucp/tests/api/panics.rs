//! A handler's panic ends a connection or a worker, and never the thread that drives it.

use std::{cell::RefCell, rc::Rc};

use ucp::{Am, AmId, Error, Status, Tag, Worker};

use crate::{common::on_each_transport, pair::Pair};

const ECHO: AmId = AmId(7);

fn assert_names_the_panic(error: &Error) {
    assert_eq!(error.status(), Status::Panicked, "{error}");
    assert!(error.cause().ends_with("active message 7 panicked: a bad request"), "{error}");
}

#[test]
fn a_panic_cuts_off_only_the_sender() {
    on_each_transport(|context| {
        for how in [Am::eager, Am::rendezvous] {
            let (mut pair, mut other) = (Pair::new(context), Worker::new(context).unwrap());
            let other_to_b = other.connect(&pair.b.address().unwrap()).unwrap();
            other.wait(other_to_b.flush()).result.unwrap();
            pair.b.on_am(ECHO, |_, call| {
                assert!(call.header() == b"good", "a bad request");
                drop(call.reply().unwrap().tag_send(Tag(0), "answer"));
            });
            let heard = [&mut pair.a, &mut pair.b].map(|worker| {
                let heard = Rc::new(RefCell::new(Vec::new()));
                let sink = Rc::clone(&heard);
                worker
                    .on_error(move |at, error| sink.borrow_mut().push((at.clone(), error.clone())));
                heard
            });

            let _sent = pair.to_b.am_send(how(Am::new(ECHO).with_reply()), b"bad", "payload");
            pair.until(|_| heard.iter().all(|it| !it.borrow().is_empty()));
            let [client, server] = heard.map(|it| it.take());
            assert_eq!((client.len(), &client[0].0), (1, &pair.to_b));
            assert_eq!((server.len(), &server[0].0), (1, &pair.to_a));
            assert_names_the_panic(&server[0].1);

            let answer = other.tag_recv(Tag(0), vec![0; 6]);
            other.wait(other_to_b.am_send(Am::new(ECHO).with_reply(), b"good", "")).result.unwrap();
            pair.until(|_| other.progress() == 0 && answer.is_done());
            assert_eq!(other.wait(answer).buf, b"answer");
        }
    });
}

#[test]
fn a_panic_over_a_message_of_no_known_sender_stops_the_worker() {
    on_each_transport(|context| {
        let mut pair = Pair::new(context);
        pair.b.on_am(ECHO, |_, _| panic!("a bad {}", "request".to_owned()));
        let open = pair.b.tag_recv(Tag(0), vec![0]);
        let _sent = pair.to_b.am_send(ECHO, &[], "");
        assert_names_the_panic(&pair.wait(open).result.unwrap_err());
        assert_names_the_panic(&pair.wait(pair.to_a.tag_send(Tag(0), "")).result.unwrap_err());
        assert_names_the_panic(&pair.b.sleep(None).unwrap_err());
    });
}

#[test]
fn a_panic_in_the_error_handler_harms_nobody() {
    on_each_transport(|context| {
        let mut server = Worker::new(context).unwrap();
        let calls = Rc::new(RefCell::new(0));
        let count = Rc::clone(&calls);
        server.on_error(move |_, _| {
            *count.borrow_mut() += 1;
            panic!("no failure was foreseen");
        });
        for round in 1..=2 {
            let client = Worker::new(context).unwrap();
            let to_client = server.connect(&client.address().unwrap()).unwrap();
            server.wait(to_client.flush()).result.unwrap();
            drop(client);
            while *calls.borrow() < round {
                server.sleep(None).unwrap();
                server.progress();
            }
        }
    });
}
