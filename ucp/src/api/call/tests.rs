use std::{
    cell::RefCell,
    pin::pin,
    rc::Rc,
    task::Waker,
    time::{Duration, Instant},
};

use super::*;
use crate::{Config, Context, Settings, Worker, raw::Label};

const HOLD: Method = Method::new(1);

fn context() -> Context {
    let mut settings = Settings::default();
    settings.set("TLS", "posix").unwrap();
    Context::new(Config::new(settings)).unwrap()
}

fn drive(workers: &mut [Worker; 2], mut done: impl FnMut(&[Worker; 2]) -> bool) {
    let start = Instant::now();
    while !done(workers) {
        assert!(start.elapsed() < Duration::from_secs(60), "it does not end");
        workers.iter_mut().for_each(|worker| _ = worker.progress());
    }
}

#[test]
fn calls_that_are_given_up_leave_no_record_on_either_side() {
    let (context, held) = (context(), Rc::new(RefCell::new(Vec::new())));
    let (mut workers, calls) = ([(); 2].map(|()| Worker::new(&context).unwrap()), held.clone());
    workers[1].on_call(HOLD, move |call| calls.borrow_mut().push(call));
    let peer = workers[0].connect(&workers[1].address().unwrap()).unwrap();
    let mut replies = [1, 1 << 20].map(|len| peer.call_timeout(HOLD, vec![0; len], Duration::MAX));
    for reply in &mut replies {
        assert!(pin!(reply).poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
    }
    drive(&mut workers, |_| held.borrow().len() == 2);
    let records = |worker: &Worker| {
        let state = worker.state();
        [
            state.calls.open.len(),
            state.timers.waiting.len(),
            state.callers.accounts.len(),
            state.endpoints.len(),
        ]
    };
    assert_eq!(workers.each_ref().map(records), [[2, 2, 0, 1], [0, 0, 1, 1]]);

    drop((replies, peer));
    for mut call in held.take() {
        let argument = call.take_argument();
        call.reply(argument);
    }
    drive(&mut workers, |workers| workers.each_ref().map(records) == [[0; 4]; 2]);
    // Nor has a late answer made an endpoint, which would keep the connection.
    drive(&mut workers, |workers| workers.iter().all(|it| it.info().unwrap().connections == 0));
}

#[test]
fn a_worker_that_takes_no_calls_says_so_and_a_call_without_a_number_ends_its_connection() {
    let context = context();
    let (mut client, plain) = (Worker::new(&context).unwrap(), raw::Worker::new(&context).unwrap());
    let peer = client.connect(&plain.address(false).unwrap()).unwrap();
    for len in [1, 1 << 20] {
        let error = client.block_on(peer.call_timeout(HOLD, vec![0; len], Duration::from_secs(60)));
        assert_eq!(error.unwrap_err().cause(), "the peer takes no calls");
    }

    let mut workers = [client, Worker::new(&context).unwrap()];
    let peer = workers[0].connect(&workers[1].address().unwrap()).unwrap();
    drop(peer.send(Label::call(1), b"short"[..].into(), "argument"));
    drive(&mut workers, |_| peer.flush().try_take().is_some_and(|done| done.result.is_err()));
}
